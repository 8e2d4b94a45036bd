"""A folder is in use for as long as a process holds its lock, which ends with the process.

The format of a journal file: a line that names its version, then checksummed MessagePack frames.

Where a record is safe the moment it is written: this process's append-only files.

How far the database is behind the journal.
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


def try_lock(folder_fd: int) -> bool:
    try:
        fcntl.flock(folder_fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


HEADER = b"counterfoil-journal 1\n"
SUFFIX = ".journal"

_FRAME = struct.Struct("<BII")  # kind, length and CRC-32 of the payload
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Record).decode


class FrameType(IntEnum):
    START = 1
    END = 2


class CorruptSegment(CounterfoilError):
    """The rest of a journal file cannot be read."""


def frame(kind: FrameType, record: Record) -> bytes:
    payload = _encode(record)
    return _FRAME.pack(kind, len(payload), zlib.crc32(payload)) + payload


def read_records(path: Path, kind: FrameType) -> Iterator[Record]:
    """The records of one kind, up to the first frame that is damaged or that a crash cut short."""
    with path.open("rb", buffering=1 << 20) as file:
        if not HEADER.startswith(file.read(len(HEADER))):
            raise CorruptSegment("it is damaged, or a newer version wrote it")
        size = path.stat().st_size
        position = len(HEADER)
        while len(head := file.read(_FRAME.size)) == _FRAME.size:
            found, length, checksum = _FRAME.unpack(head)
            if found not in (FrameType.START, FrameType.END):
                raise CorruptSegment(f"it is damaged at byte {position}")
            if position + _FRAME.size + length > size:
                raise CorruptSegment(f"it ends inside the frame at byte {position}")
            payload = file.read(length)
            if zlib.crc32(payload) != checksum:
                raise CorruptSegment(f"it is damaged at byte {position}")
            if found == kind:
                try:
                    yield _decode(payload)
                except msgspec.DecodeError:
                    raise CorruptSegment(f"the frame at byte {position} is no record") from None
            position += _FRAME.size + length


JOURNAL = "journal"  # in the data folder

_SPARE_BYTES = 4 << 20  # so that the database has room to take what the journal holds


class Journal:
    """The pipeline's sink. Calls append to the last segment, and the writer drains and deletes the others.

    Each new segment repeats the starts of the calls still open, so no segment needs an earlier one.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        root.mkdir(mode=0o700, exist_ok=True)
        # Named only once it is locked, or another process could take it for a dead one's.
        unnamed = root / f".{new_ulid()}"
        unnamed.mkdir(mode=0o700)
        self._folder_fd = os.open(unnamed, os.O_RDONLY)
        fcntl.flock(self._folder_fd, fcntl.LOCK_EX)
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
        """Records that the disk would not take. No call is admitted until they are `rescued`."""
        return self._stranded.copy()

    def rescued(self, records: list[Record]) -> None:
        with self._lock:
            del self._stranded[: len(records)]
            for record in records:
                self._close_call(record)

    def sealed(self) -> list[Path]:
        """The segments that are no longer written to, oldest first."""
        return [path for path in segments_in(self.directory) if path != self._path]

    def seal(self) -> None:
        """Starts a new segment, if the present one holds anything to drain."""
        with self._lock:
            if self._has_ends:
                retired = self._fd
                self._start_segment()
                self._retired_fds.append(retired)

    def sync(self) -> None:
        """Makes what was written safe from a power cut, and looks how much room is left."""
        with self._lock:
            retired, self._retired_fds = self._retired_fds, []
            current, is_dirty, self._is_dirty = self._fd, self._is_dirty, False
        try:
            # A segment with no links has been drained.
            for fd in [*retired, current, self._folder_fd] if is_dirty else []:
                if os.fstat(fd).st_nlink:
                    os.fsync(fd)
        finally:
            for fd in retired:
                os.close(fd)
        self._free = shutil.disk_usage(self.root).free

    def is_empty(self) -> bool:
        return not (self._has_ends or self._open_calls or self.sealed())

    def close(self) -> None:
        """Leaves the folder for the next start if it still holds anything."""
        self.sync()
        if self.is_empty():
            shutil.rmtree(self.directory)
        os.close(self._fd)
        os.close(self._folder_fd)

    def _start_segment(self) -> None:
        path = self.directory / f"{self._number + 1:012}{SUFFIX}"
        opening = b"".join([HEADER, *(start for start, _ in self._open_calls.values())])
        fd = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o600)
        try:
            _write_all(fd, opening)
        except OSError:
            os.close(fd)
            path.unlink()
            raise
        self._number += 1
        self._path, self._fd, self._size = path, fd, len(opening)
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


def segments_in(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"*{SUFFIX}"))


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
