"""The leaves of the ledger, one for each record, and the purges among them.

A purge is an entry that declares a deletion in advance. Every missing part needs one, later in the ledger.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from hashlib import sha256
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct

from counterfoil.ledger.errors import Tampered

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


class Purge(msgspec.Struct, frozen=True, omit_defaults=True):
    """A declaration of which parts of which records are about to be deleted, and why."""

    reason: Literal["retention", "cleanup", "erasure"]
    part: PartName  # the parts after it are deleted too
    records: int
    # It covers either the records of these types from before this time, or the content at these ranges of positions.
    log_types: tuple[str, ...] = ()
    before_us: int = 0
    ranges: tuple[tuple[int, int], ...] = ()


class _Metadata(msgspec.Struct):
    purge: Purge


class _Details(msgspec.Struct):
    metadata: _Metadata


class _Row(msgspec.Struct):
    timestamp_us: int
    details: _Details
    user_identity: str | None = None


class DeclaredPurge(NamedTuple):
    """A purge as read from the ledger, with its position, its time and who made it."""

    position: int
    row: bytes
    timestamp_us: int
    member: str | None
    purge: Purge

    @classmethod
    def read(cls, position: int, row: bytes | None) -> "DeclaredPurge":
        try:
            read = msgspec.json.decode(row or b"", type=_Row)
        except (msgspec.DecodeError, UnicodeDecodeError):
            message = f"Entry {position} is listed as a purge, and its row is missing or is not a purge."
            raise Tampered(message) from None
        return cls(position, row or b"", read.timestamp_us, read.user_identity, read.details.metadata.purge)


class Purges:
    """All the purges of a ledger, indexed to find the one that explains a missing part."""

    def __init__(self, declared: Iterable[DeclaredPurge]) -> None:
        self.by_position = {each.position: each for each in sorted(declared, key=lambda each: each.position)}
        self._by_time = [each for each in reversed(self.by_position.values()) if each.purge.log_types]
        self._ranges = list(_disjoint(self.by_position.values()))

    def covering(self, position: int, leaf: Leaf, part: PartName) -> int | None:
        """Return the position of a purge that deleted this part, or None if there is none."""
        if position in self.by_position:
            return None  # purges stay for ever
        if part == "content" and (index := bisect_right(self._ranges, position, key=lambda each: each[0])):
            _, last, purge_position = self._ranges[index - 1]
            if position <= last:
                return purge_position
        for declared in self._by_time:
            if declared.position < position:
                break
            purge = declared.purge
            takes_part = PART_NAMES.index(purge.part) <= PART_NAMES.index(part)
            if takes_part and leaf.log_type in purge.log_types and leaf.timestamp_us < purge.before_us:
                return declared.position
        return None


def is_purge(row: bytes) -> bool:
    try:
        return b'"purge":' in row and bool(msgspec.json.decode(row, type=_Row))
    except msgspec.DecodeError:
        return False


def to_ranges(positions: Iterable[int]) -> tuple[tuple[int, int], ...]:
    """Merge positions into inclusive ranges of consecutive numbers."""
    ranges: list[tuple[int, int]] = []
    for position in sorted(positions):
        first = ranges.pop()[0] if ranges and ranges[-1][1] == position - 1 else position
        ranges.append((first, position))
    return tuple(ranges)


def _disjoint(purges: Iterable[DeclaredPurge]) -> Iterator[tuple[int, int, int]]:
    covered = -1
    ranges = (
        (first, min(last, each.position - 1), each.position) for each in purges for first, last in each.purge.ranges
    )
    for first, last, position in sorted(ranges):
        if last > covered:
            yield max(first, covered + 1), last, position
            covered = last
