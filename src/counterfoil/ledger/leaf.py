"""The leaves of the ledger, one for each record."""

import struct
from hashlib import sha256
from typing import Literal

from msgspec import Struct

PartName = Literal["usage", "row", "content"]
PART_NAMES: tuple[PartName, ...] = ("usage", "row", "content")  # deleting a part also deletes those after it
NO_CONTENT = bytes(32)

_VERSION = 1
_HEAD = struct.Struct(">Bqq32s32s32s")
LOG_TYPE_AT = _HEAD.size


class Leaf(Struct, frozen=True, gc=False):
    """A record's times, its type and a digest of each of its three parts. A digest remains when its part is deleted."""

    logged_us: int  # when it entered the ledger. This never decreases
    timestamp_us: int
    usage: bytes
    row: bytes
    content: bytes
    log_type: str

    @classmethod
    def decode(cls, data: bytes) -> "Leaf | None":
        """Decode a leaf. Return None if it is damaged or of another version."""
        if not isinstance(data, bytes) or len(data) <= LOG_TYPE_AT or data[0] != _VERSION:
            return None
        _, logged_us, timestamp_us, usage, row, content = _HEAD.unpack_from(data)
        return cls(logged_us, timestamp_us, usage, row, content, data[LOG_TYPE_AT:].decode("latin-1"))

    def encode(self) -> bytes:
        fixed = _HEAD.pack(_VERSION, self.logged_us, self.timestamp_us, self.usage, self.row, self.content)
        return fixed + self.log_type.encode()


class Entry(Struct, frozen=True, gc=False):
    """An encoded leaf with those of its parts that are available, each as JSON text."""

    position: int  # its index in the tree
    leaf: bytes
    usage: bytes | None = None
    row: bytes | None = None
    content: bytes | None = None

    def part_text(self, name: PartName) -> str | None:
        part: bytes | None = getattr(self, name)
        return None if part is None else part.decode(errors="replace")


def part_digest(part: bytes | None) -> bytes:
    return NO_CONTENT if part is None else sha256(part).digest()
