"""The backup file format: a version line, then checksummed frames. See docs/reference/formats/backup.md."""

import re
import struct
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO

import msgspec
import zstandard

from counterfoil.core.errors import CounterfoilError

NAME = b"counterfoil-backup "
HEADER = NAME + b"1\n"

_FRAME = struct.Struct("<III")  # the payload's length, the CRC-32 of that, and the CRC-32 of all payloads so far
_MAX_PART_BYTES = 1 << 30  # as much as either database takes in a row


class BadBackup(CounterfoilError):
    """A backup cannot be read. The message is written to follow the file's name."""


class BackupHeader(msgspec.Struct, tag="opening"):
    """The first frame of a backup: the database schema, the Counterfoil version and the time."""

    schema: str
    version: str
    created_us: int


class Rows(msgspec.Struct, tag="rows"):
    """A batch of rows of one table."""

    table: str
    columns: list[str]
    rows: list[tuple[Any, ...]]

    def __post_init__(self) -> None:
        if any(len(row) != len(self.columns) for row in self.rows):
            raise ValueError("a row does not fit its columns")


class Chunk(msgspec.Struct, tag="chunk"):
    """The next bytes of a file in the data directory."""

    path: bytes
    data: bytes


class _End(msgspec.Struct, tag="end"):
    pass


Part = Rows | Chunk


def write_backup(file: BinaryIO, backup_header: BackupHeader, parts: Iterable[Part]) -> None:
    compress, checksum = zstandard.ZstdCompressor().compress, 0
    file.write(HEADER)
    for part in chain([backup_header], parts, [_End()]):
        payload = compress(msgspec.msgpack.encode(part))
        checksum = zlib.crc32(payload, checksum)
        file.write(_FRAME.pack(len(payload), _length_crc(len(payload)), checksum) + payload)


def read_backup(file: BinaryIO) -> tuple[BackupHeader, Iterator[Part]]:
    """Return a backup's header and parts. The file is known to be intact only once the parts end without an error."""
    if (header := file.read(len(HEADER))) != HEADER:
        if HEADER.startswith(header):
            raise BadBackup("is cut short" if header else "is empty")
        if re.fullmatch(NAME + rb"\d[\d\n]", header):
            raise BadBackup("is in a newer format of backup. Upgrade Counterfoil")
        raise BadBackup("is damaged at its start" if header.startswith(NAME) else "is not a Counterfoil backup")
    frames = _frames(file)
    if not isinstance(backup_header := next(frames), BackupHeader):
        raise BadBackup("is damaged at its start")
    return backup_header, _parts(frames, file)


def _parts(frames: Iterator[BackupHeader | Part | _End], file: BinaryIO) -> Iterator[Part]:
    while isinstance(part := next(frames), Part):
        yield part
    if not isinstance(part, _End) or file.read(1):
        raise BadBackup("is damaged: something follows its end")


def _frames(file: BinaryIO) -> Iterator[BackupHeader | Part | _End]:
    decompress = zstandard.ZstdDecompressor().decompress
    decode = msgspec.msgpack.Decoder(BackupHeader | Part | _End).decode
    position, checksum = len(HEADER), 0
    while True:
        damaged = BadBackup(f"is damaged at or after byte {position:,}")
        length, length_crc, expected = _FRAME.unpack(_exactly(file, _FRAME.size))
        if length_crc != _length_crc(length) or length > _MAX_PART_BYTES:
            raise damaged
        payload = _exactly(file, length)
        checksum = zlib.crc32(payload, checksum)
        try:
            if checksum != expected or zstandard.frame_content_size(payload) > _MAX_PART_BYTES:
                raise damaged
            yield decode(decompress(payload))
        except (zstandard.ZstdError, msgspec.DecodeError):
            raise damaged from None
        position += _FRAME.size + length


def _exactly(file: BinaryIO, size: int) -> bytes:
    if len(data := file.read(size)) < size:
        raise BadBackup("is cut short")
    return data


def _length_crc(length: int) -> int:
    return zlib.crc32(length.to_bytes(4, "little"))
