"""The journal's files, called segments. Each has a version line, then checksummed MessagePack frames.

Each process writes to a directory of its own. It holds a lock on that directory, which is released when it exits.
"""

import fcntl
import logging
import os
import shutil
import struct
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from enum import IntEnum
from pathlib import Path

import msgspec

from counterfoil.core.errors import CounterfoilError, HttpError
from counterfoil.core.ids import new_ulid
from counterfoil.records.record import Record

logger = logging.getLogger(__name__)

HEADER = b"counterfoil-journal 1\n"
SUFFIX = ".journal"

_FRAME = struct.Struct("<BII")  # type, length and CRC-32 of the payload
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Record).decode

JOURNAL = "journal"  # in the data directory

_SPARE_BYTES = 4 << 20  # so that the database has room to take what the journal holds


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
    """The rest of a journal file cannot be read."""


def frame(frame_type: FrameType, record: Record) -> bytes:
    payload = _encode(record)
    return _FRAME.pack(frame_type, len(payload), zlib.crc32(payload)) + payload


def read_records(path: Path, frame_type: FrameType) -> Iterator[Record]:
    """Yield the records of one frame type. Raise `CorruptSegment` at the first damaged or incomplete frame."""
    with path.open("rb", buffering=1 << 20) as file:
        if not HEADER.startswith(file.read(len(HEADER))):
            raise CorruptSegment("it is damaged, or a newer version wrote it")
        size = path.stat().st_size
        position = len(HEADER)
        while len(frame_header := file.read(_FRAME.size)) == _FRAME.size:
            found, length, checksum = _FRAME.unpack(frame_header)
            if found not in (FrameType.START, FrameType.END):
                raise CorruptSegment(f"it is damaged at byte {position}")
            if position + _FRAME.size + length > size:
                raise CorruptSegment(f"it ends inside the frame at byte {position}")
            payload = file.read(length)
            if zlib.crc32(payload) != checksum:
                raise CorruptSegment(f"it is damaged at byte {position}")
            if found == frame_type:
                try:
                    yield _decode(payload)
                except msgspec.DecodeError:
                    raise CorruptSegment(f"the frame at byte {position} is not a record") from None
            position += _FRAME.size + length


class Journal:
    """This process's journal. Calls append to the last segment, and the writer drains and deletes the others.

    Each new segment repeats the start frames of the calls that are still open, so no segment needs an earlier one.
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
        start = frame(FrameType.START, record)
        with self._lock:
            if not self._append(start):
                raise _full()
            self._close_call(record)  # each attempt of a call begins it anew
            self._open_calls[record.request_id] = start, room
            self._reserved += room

    def end(self, record: Record) -> None:
        end = frame(FrameType.END, record)
        with self._lock:
            if self._append(end):
                self._has_ends = True
                self._close_call(record)
            else:
                self._stranded.append(record)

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
        return [path for path in segments_in(self.directory) if path != self._path]

    def seal(self) -> None:
        """Start a new segment, if the current one holds anything to drain."""
        with self._lock:
            if self._has_ends:
                retired = self._fd
                self._start_segment()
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

    def _append(self, frame: bytes) -> bool:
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


def _write_all(fd: int, data: bytes) -> None:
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
