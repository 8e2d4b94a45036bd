"""The journal's files, called segments. Each has a version line, then checksummed MessagePack frames.

Each process writes to a directory of its own. It holds a lock on that directory, which is released when it exits.
"""

import fcntl
import logging
import mmap
import os
import re
import shutil
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from functools import cache
from itertools import islice, repeat
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from counterfoil.core.errors import CounterfoilError, HttpError
from counterfoil.core.ids import new_ulid
from counterfoil.records.record import Bodies, Record

logger = logging.getLogger(__name__)

HEADER = b"counterfoil-journal 2\n"
SUFFIX = ".journal"

_FRAME = struct.Struct("<BII")  # type, length of the payload, and checksum
_FRAME_START = re.compile(rb"(?=[\1\2].{8}(?:[\x80-\x8f]|\xde..)\xaarequest_id)", re.DOTALL)  # every record begins so
_ENDS_TRIED = 64  # for a frame whose length may be wrong
_encode = msgspec.msgpack.Encoder().encode
_encode_into = msgspec.msgpack.Encoder().encode_into
_decode = msgspec.msgpack.Decoder(Record).decode

JOURNAL = "journal"  # in the data directory

_SPARE_BYTES = 4 << 20  # so that the database has room to take what the journal holds
_REUSED_BUFFER_BYTES = 2 << 20
# A segment with more records, or more bytes, is read back from the disk.
_RECORDS_IN_MEMORY = 2000
_BYTES_IN_MEMORY = 32 << 20


def try_lock(directory_fd: int) -> bool:
    try:
        fcntl.flock(directory_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


class FrameType(IntEnum):
    """Whether a frame holds a call's record from before it was sent, or from after it ended."""

    START = 1
    END = 2


class CorruptSegment(CounterfoilError):
    """Part of a journal file cannot be read."""


class Frame(NamedTuple):
    """An intact frame of a segment."""

    position: int
    type: int
    payload: bytes


def frame(frame_type: FrameType, record: Record) -> bytes:
    return bytes(_frame_into(bytearray(), frame_type, record))


def _frame_into(buffer: bytearray, frame_type: FrameType, record: Record) -> bytearray:
    """Replace a buffer's content with a frame. A buffer that is used again is quicker than a new one that must grow."""
    _encode_into(record, buffer, _FRAME.size)
    return _with_header(buffer, frame_type)


def _with_header(buffer: bytearray, frame_type: int) -> bytearray:
    """Write a frame's header into the room that was left for it before the payload."""
    checksum = zlib.crc32(memoryview(buffer)[_FRAME.size :], _seed(frame_type))
    _FRAME.pack_into(buffer, 0, frame_type, len(buffer) - _FRAME.size, checksum)
    return buffer


def with_bodies(fd: int, position: int, bodies: Bodies) -> bytes:
    """Return a stored frame with other bodies. Its other fields keep their bytes, whichever version wrote them."""
    frame_type, length, _ = _FRAME.unpack(os.pread(fd, _FRAME.size, position))
    payload = os.pread(fd, length, position + _FRAME.size)
    stored = msgspec.msgpack.decode(payload, type=dict[str, msgspec.Raw])["bodies"]
    return bytes(_with_header(bytearray(_FRAME.size) + payload.replace(bytes(stored), _encode(bodies)), frame_type))


@cache
def _seed(frame_type: int) -> int:
    """Return the start value of a frame's checksum, which makes it cover the file's version and the frame's type."""
    return zlib.crc32(HEADER + bytes([frame_type]))


def read_records(path: Path, frame_type: FrameType) -> Iterator[Record]:
    """Yield the intact records of one frame type. Then raise `CorruptSegment` if any part was damaged or cut short."""
    return (record for _, record in read_positioned_records(path, frame_type))


def read_positioned_records(path: Path, frame_type: FrameType) -> Iterator[tuple[int, Record]]:
    """Do the same as `read_records`, and also yield the position of each record's frame."""
    damaged: list[int] = []
    with path.open("rb", buffering=1 << 20) as file:
        for found in _frames(file, damaged):
            if found.type == frame_type:
                try:
                    yield found.position, _decode(found.payload)
                except (msgspec.DecodeError, UnicodeDecodeError):
                    damaged.append(found.position)
    if damaged and damaged[0] == 0:
        raise CorruptSegment("its first line is damaged, or a newer version wrote it")
    if damaged:
        more = f" and {len(damaged) - 1:,} more" if len(damaged) > 1 else ""
        raise CorruptSegment(f"the frame at byte {damaged[0]}{more} cannot be read")


def _frames(file: BinaryIO, damaged: list[int]) -> Iterator[Frame]:
    """Yield the intact frames, and add the positions of the others to `damaged`."""
    header = file.read(len(HEADER))
    is_version_1 = header[-2:-1] == b"1"  # its checksums cover only the payload
    if not (HEADER.startswith(header) or header == b"counterfoil-journal 1\n"):
        damaged.append(0)
    size, position = os.fstat(file.fileno()).st_size, len(HEADER)
    while position + _FRAME.size <= size:
        frame_type, length, checksum = _FRAME.unpack(file.read(_FRAME.size))
        seeds = (_seed(frame_type), 0) if is_version_1 else (_seed(frame_type),)
        end = position + _FRAME.size + length
        payload = file.read(length) if end <= size and frame_type in (FrameType.START, FrameType.END) else None
        if payload and checksum in map(zlib.crc32, repeat(payload), seeds):
            yield Frame(position, frame_type, payload)
        else:
            damaged.append(position)
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                end = file.seek(_end_of_damage(data, position, seeds))
        position = end


def _end_of_damage(data: mmap.mmap, position: int, seeds: tuple[int, ...]) -> int:
    """Return where the frame after a damaged one starts.

    A search for it comes last, since a caller's text in the damaged frame could be made to look like a frame.
    """
    _, length, checksum = _FRAME.unpack_from(data, position)
    start = position + _FRAME.size
    later = [found.start() for found in islice(_FRAME_START.finditer(data, position + 1), _ENDS_TRIED)] + [len(data)]
    for running in seeds:  # only the length is wrong, if the checksum fits another one
        for begin, end in zip([start, *later], later[:_ENDS_TRIED], strict=False):
            if (running := zlib.crc32(data[max(begin, start) : end], running)) == checksum:
                return end
    declared_end: int = start + length
    if declared_end == len(data) or (declared_end < len(data) and _FRAME_START.match(data, declared_end)):
        return declared_end
    is_cut_short = declared_end > len(data) and _FRAME_START.match(data, position)
    return len(data) if is_cut_short else later[0]


class Journal:
    """This process's journal. Calls append to the last segment, and the writer drains and deletes the others.

    Each new segment repeats the start frames of the calls that are still open, so no segment needs an earlier one.
    While the writer keeps up, it takes the records from memory, so a record must not be changed after `end`.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        root.mkdir(mode=0o700, exist_ok=True)
        # Named only once it is locked, or another process could mistake it for an abandoned one.
        unnamed = root / f".{new_ulid()}"
        unnamed.mkdir(mode=0o700)
        self._directory_fd = os.open(unnamed, os.O_RDONLY)
        fcntl.flock(self._directory_fd, fcntl.LOCK_EX)
        self.directory = unnamed.rename(root / unnamed.name[1:])

        self._lock = threading.Lock()
        self._open_calls: dict[str, tuple[bytes, int]] = {}
        self._stranded: list[Record] = []
        self._retired_fds: list[int] = []
        self._buffer = bytearray()
        self._sealed: dict[Path, list[Record] | None] = {}  # each with its records, if they are in memory
        self._reserved = self._number = 0
        self._has_ends = self._is_dirty = False
        self._free = shutil.disk_usage(root).free
        self._start_segment()

    def check_room(self, room: int = 0) -> None:
        if self._stranded or self._free - self._reserved - room < _SPARE_BYTES:
            raise _full()

    def begin(self, record: Record, room: int) -> None:
        """Record that a call is about to be sent, and reserve `room` bytes. Raise `HttpError` if the disk is full."""
        self.check_room(room)
        with self._lock:
            start = bytes(_frame_into(self._buffer, FrameType.START, record))
            if not self._append(start):
                raise _full()
            self._close_call(record)  # each attempt of a call begins it anew
            self._open_calls[record.request_id] = start, room
            self._reserved += room

    def end(self, record: Record) -> None:
        with self._lock:
            if self._append(_frame_into(self._buffer, FrameType.END, record)):
                self._has_ends = True
                self._close_call(record)
                self._keep_in_memory(record)
            else:
                self._stranded.append(record)
            if len(self._buffer) > _REUSED_BUFFER_BYTES:
                self._buffer = bytearray()

    def take_ended(self, path: Path) -> list[Record] | None:
        """Return the records that ended in a sealed segment, once, or None if they must be read from the file."""
        ended, self._sealed[path] = self._sealed[path], None
        return ended

    def stranded(self) -> list[Record]:
        """Return the records that could not be written to disk. Calls are refused until they are `rescued`."""
        return self._stranded.copy()

    def rescued(self, records: list[Record]) -> None:
        with self._lock:
            del self._stranded[: len(records)]
            for record in records:
                self._close_call(record)

    def sealed(self) -> list[Path]:
        """Return the segments that are no longer written to, oldest first."""
        self._sealed = {path: ended for path, ended in self._sealed.items() if path.exists()}
        return list(self._sealed)

    def seal(self) -> None:
        """Start a new segment, if the current one holds anything to drain."""
        with self._lock:
            if self._has_ends:
                retired, path, ended = self._fd, self._path, self._ended
                self._start_segment()
                self._sealed[path] = ended
                self._retired_fds.append(retired)

    def sync(self) -> None:
        """Sync what was written to the disk, and measure the free space."""
        with self._lock:
            retired, self._retired_fds = self._retired_fds, []
            current, is_dirty, self._is_dirty = self._fd, self._is_dirty, False
        try:
            # A segment with no links has been drained.
            for fd in [*retired, current, self._directory_fd] if is_dirty else []:
                if os.fstat(fd).st_nlink:
                    os.fsync(fd)
        finally:
            for fd in retired:
                os.close(fd)
        self._free = shutil.disk_usage(self.root).free

    def is_empty(self) -> bool:
        return not (self._has_ends or self._open_calls or self.sealed())

    def close(self) -> None:
        """Close the journal. If it still holds records, leave its directory for the next start."""
        self.sync()
        if self.is_empty():
            shutil.rmtree(self.directory)
        os.close(self._fd)
        os.close(self._directory_fd)

    def _start_segment(self) -> None:
        path = self.directory / f"{self._number + 1:012}{SUFFIX}"
        preamble = b"".join([HEADER, *(start for start, _ in self._open_calls.values())])
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            _write_all(fd, preamble)
        except OSError:
            os.close(fd)
            path.unlink()
            raise
        self._number += 1
        self._path, self._fd, self._size = path, fd, len(preamble)
        self._has_ends, self._is_dirty = False, True
        self._ended: list[Record] | None = []

    def _keep_in_memory(self, record: Record) -> None:
        if self._ended is not None and len(self._ended) < _RECORDS_IN_MEMORY and self._size <= _BYTES_IN_MEMORY:
            self._ended.append(record)
        else:
            self._ended = None

    def _append(self, frame: bytes | bytearray) -> bool:
        try:
            _write_all(self._fd, frame)
        except OSError as error:
            logger.error("The journal cannot be written: %s. Calls are refused until it can.", error.strerror)
            self._free = 0
            os.ftruncate(self._fd, self._size)
            return False
        self._size += len(frame)
        self._free -= len(frame)
        self._is_dirty = True
        return True

    def _close_call(self, record: Record) -> None:
        _, room = self._open_calls.pop(record.request_id, (b"", 0))
        self._reserved -= room


def segments_in(directory: Path) -> list[Path]:
    return sorted(directory.glob(f"*{SUFFIX}"))


def _write_all(fd: int, data: bytes | bytearray) -> None:
    written = os.write(fd, data)
    while written < len(data):
        written += os.write(fd, data[written:])


def _full() -> HttpError:
    return HttpError(503, "cannot_record", "Calls cannot be recorded, so they are refused: the gateway's disk is full.")


def bytes_waiting(journal: Journal) -> int:
    total = 0
    for path in segments_in(journal.directory):
        with suppress(FileNotFoundError):  # it has just been drained
            total += max(path.stat().st_size - len(HEADER), 0)
    return total
