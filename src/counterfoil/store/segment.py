"""The format of a journal file: a line that names its version, then checksummed MessagePack frames."""

import struct
import zlib
from collections.abc import Iterator
from enum import IntEnum
from pathlib import Path

import msgspec

from counterfoil.errors import CounterfoilError
from counterfoil.records.record import Record

HEADER = b"counterfoil-journal 1\n"
SUFFIX = ".journal"

_FRAME = struct.Struct("<BII")  # kind, length and CRC-32 of the payload
_encode = msgspec.msgpack.Encoder().encode
_decode = msgspec.msgpack.Decoder(Record).decode


class Kind(IntEnum):
    START = 1
    END = 2


class Unreadable(CounterfoilError):
    """The rest of a journal file cannot be read."""


def frame(kind: Kind, record: Record) -> bytes:
    payload = _encode(record)
    return _FRAME.pack(kind, len(payload), zlib.crc32(payload)) + payload


def read_records(path: Path, kind: Kind) -> Iterator[Record]:
    """The records of one kind, up to the first frame that is damaged or that a crash cut short."""
    with path.open("rb", buffering=1 << 20) as file:
        if not HEADER.startswith(file.read(len(HEADER))):
            raise Unreadable("it is damaged, or a newer version wrote it")
        size = path.stat().st_size
        position = len(HEADER)
        while len(head := file.read(_FRAME.size)) == _FRAME.size:
            found, length, checksum = _FRAME.unpack(head)
            if found not in (Kind.START, Kind.END):
                raise Unreadable(f"it is damaged at byte {position}")
            if position + _FRAME.size + length > size:
                raise Unreadable(f"it ends inside the frame at byte {position}")
            payload = file.read(length)
            if zlib.crc32(payload) != checksum:
                raise Unreadable(f"it is damaged at byte {position}")
            if found == kind:
                try:
                    yield _decode(payload)
                except msgspec.DecodeError:
                    raise Unreadable(f"the frame at byte {position} is no record") from None
            position += _FRAME.size + length
