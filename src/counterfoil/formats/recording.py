"""The recording format: a header, a line for each call, and an end line. See docs/reference/formats/recording.md.

Event streams are delta-encoded: each event mostly repeats the one before, so only the part that differs is kept.
"""

import codecs
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Annotated, BinaryIO

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from counterfoil.config import LoggingSettings
from counterfoil.core.errors import ConfigError
from counterfoil.core.text import common_prefix_length
from counterfoil.records.blobs import HOLE, Blob
from counterfoil.records.privacy import EXACT, PrivacyFilter, recording_settings
from counterfoil.records.record import Bodies, Caller, CapturedCall, CapturedRun, Record
from counterfoil.wire import jsontext

FORMAT = "counterfoil-recording"
VERSION = 2

_MAX_BODY = 512 << 20
_MAX_DEPTH = 64
_MAX_HEADER = 16 << 10
_KEPT_HEADERS = ("content-type", "x-should-retry")
_CHECK = b'{"check":"%08x",'
_CHECK_BYTES = len(_CHECK % 0)

Parts = list[str | int]  # a blob's text, with the number of a child in place of each hole

_Length = Annotated[int, Meta(ge=0)]
# A whole event, or its middle between the lengths of the prefix and the suffix that it shares with the previous one.
Frame = str | tuple[_Length, str, _Length]

_AFTER_AN_EVENT = re.compile(r"(?<=\n\n)|(?<=\n\r\n)")
_MIN_SHARED = 16  # characters


class _Header(Struct, omit_defaults=True):
    format: str
    version: int
    masked: bool = False
    sensitive_keys: str = ""


class _Line(Struct, omit_defaults=True):
    call: Record | None = None
    pieces: list[Parts] = []  # the blobs that are new in this line. The name is part of the format
    request: int | None = None
    response: int | None = None
    frames: list[Frame] | None = None
    end: bool = False


class RecordingWriter:
    """Encodes the lines of a recording in order. Each blob is written once, and then referred to by its number."""

    def __init__(self, settings: LoggingSettings) -> None:
        header = _Header(FORMAT, VERSION, settings.mask_sensitive_data, settings.sensitive_keys)
        self.header = msgspec.json.encode(header) + b"\n"
        self._check = zlib.crc32(self.header.rstrip())
        self._numbers: dict[bytes, int] = {}

    def call(self, record: Record) -> bytes:
        bodies, line = record.bodies or Bodies(), _Line(_without_private_fields(record))
        line.request = self._add_blob(bodies.request, line.pieces) if bodies.request else None
        if bodies.response and record.metadata.get("streaming") and bodies.response.text.startswith(b'"'):
            line.frames = encode_stream(jsontext.loads(bodies.response.text))
        elif bodies.response:
            line.response = self._add_blob(bodies.response, line.pieces)
        return self._checked(line)

    def end(self) -> bytes:
        return self._checked(_Line(end=True))

    def _add_blob(self, blob: Blob, new: list[Parts]) -> int:
        if blob.digest not in self._numbers:
            first, *rest = (text.decode(errors="replace") for text in blob.text.split(HOLE))
            parts: Parts = [first]
            for child, text in zip(blob.children, rest, strict=True):
                parts += [self._add_blob(child, new), text]
            new.append([part for part in parts if part != ""])
            self._numbers[blob.digest] = len(self._numbers)
        return self._numbers[blob.digest]

    def _checked(self, line: _Line) -> bytes:
        rest = msgspec.json.encode(line)[1:]
        self._check = zlib.crc32(rest, self._check)
        return _CHECK % self._check + rest + b"\n"


def encode_recording(run: CapturedRun) -> Iterator[bytes]:
    writer = RecordingWriter(recording_settings(run.sensitive_keys, masks=run.is_masked))
    exact = PrivacyFilter.create(EXACT)
    yield writer.header
    for call in run.calls:
        bodies = Bodies(exact.body(call.request()), exact.body(call.response()))
        yield writer.call(replace(call.record, bodies=bodies))
    yield writer.end()


def _without_private_fields(record: Record) -> Record:
    headers = {name: value for name, value in record.response_headers.items() if name in _KEPT_HEADERS}
    anonymous = replace(
        record, caller=Caller(), client_ip=None, charge=None, stored_ids=(), stored_tokens=None, error_stack_trace=None
    )
    return replace(anonymous, request_headers={}, response_headers=headers, bodies=None)


def is_recording(path: Path) -> bool:
    with path.open("rb") as file:
        return FORMAT.encode() in file.readline(_MAX_HEADER)


def read_recording(path: Path) -> CapturedRun:
    with path.open("rb") as file:
        first = file.readline(_MAX_HEADER).removeprefix(codecs.BOM_UTF8).strip()
        header, blobs, has_ended = _header(first, path), _BlobTable(), False
        run = CapturedRun([], header.masked, sensitive_keys=header.sensitive_keys)
        for number, line in _lines(file, zlib.crc32(first), path):
            try:
                blobs.add(line.pieces)
                if line.call:
                    response = blobs.reader(line.response) if line.frames is None else _stream_reader(line.frames)
                    run.calls.append(CapturedCall(line.call, blobs.reader(line.request), response))
            except (IndexError, ValueError):
                raise _damaged(path, number) from None
            has_ended = line.end
    if not has_ended:
        run.warnings.append(f"{path} has no last line, so its run was killed or is not over. Calls may be missing.")
    return run


def _header(line: bytes, path: Path) -> _Header:
    try:
        header = msgspec.json.decode(line, type=_Header)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        header = _Header("", 0)
    if header.format != FORMAT:
        raise ConfigError(f"{path}: is {'not a recording, or is damaged' if path.stat().st_size else 'empty'}.")
    if not 1 <= header.version <= VERSION:
        message = (
            f"{path}: is a recording of version {header.version}, and this reads up to {VERSION}. Upgrade Counterfoil."
        )
        raise ConfigError(message)
    return header


def _lines(file: BinaryIO, check: int, path: Path) -> Iterator[tuple[int, _Line]]:
    decode = msgspec.json.Decoder(_Line).decode
    for number, text in enumerate(map(bytes.strip, file), 2):
        if not text:
            continue
        if not text.startswith(_CHECK % (check := zlib.crc32(text[_CHECK_BYTES:], check))):
            raise _damaged(path, number)
        try:
            yield number, decode(text)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise _damaged(path, number) from None


class _BlobTable:
    def __init__(self) -> None:
        self._parts: list[list[bytes | int]] = []
        self._sizes: list[int] = []
        self._depths: list[int] = []

    def add(self, blobs: list[Parts]) -> None:
        for parts in blobs:
            children = [part for part in parts if isinstance(part, int)]
            size = sum(len(part) if isinstance(part, str) else self._sizes[part] + 1 for part in parts)
            depth = 1 + max((self._depths[child] for child in children), default=0)
            if size > _MAX_BODY or depth > _MAX_DEPTH or min(children, default=0) < 0:
                raise ValueError
            self._parts.append([part.encode() if isinstance(part, str) else part for part in parts])
            self._sizes.append(size)
            self._depths.append(depth)

    def reader(self, number: int | None) -> partial[bytes]:
        return partial(self._joined, [b"null"] if number is None else self._parts[number])

    def _joined(self, parts: list[bytes | int]) -> bytes:
        return b"".join([self._joined(self._parts[part]) if isinstance(part, int) else part for part in parts])


def _stream_reader(frames: list[Frame]) -> Callable[[], bytes]:
    if decoded_size(frames) > _MAX_BODY:
        raise ValueError
    return lambda: jsontext.dumps(decode_stream(frames))


def _damaged(path: Path, number: int) -> ConfigError:
    return ConfigError(f"{path}: is damaged or cut short at line {number}. The lines before that still work.")


def encode_stream(stream: str) -> list[Frame]:
    frames: list[Frame] = []
    previous = ""
    for event in filter(None, _AFTER_AN_EVENT.split(stream)):
        start = common_prefix_length(previous, event)
        end = common_prefix_length(previous[start:][::-1], event[start:][::-1])
        frames.append((start, event[start : len(event) - end], end) if start + end >= _MIN_SHARED else event)
        previous = event
    return frames


def decoded_size(frames: list[Frame]) -> int:
    """Return an upper bound on the characters that the frames decode to."""
    return sum(len(frame) if isinstance(frame, str) else frame[0] + len(frame[1]) + frame[2] for frame in frames)


def decode_stream(frames: list[Frame]) -> str:
    events = [""]
    for frame in frames:
        if not isinstance(frame, str):
            (start, middle, end), previous = frame, events[-1]
            frame = previous[:start] + middle + previous[len(previous) - end :]
        events.append(frame)
    return "".join(events)
