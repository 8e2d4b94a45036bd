"""The leaves of the ledger, one for each record, and the purges among them.

A purge is an entry that declares a deletion in advance. Every missing part needs one, later in the ledger.
"""

import struct
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from hashlib import sha256
from itertools import takewhile
from types import MappingProxyType
from typing import Any, Literal, NamedTuple

import msgspec
from msgspec import Struct

from counterfoil.ledger.errors import Tampered

PartName = Literal["usage", "row", "content"]
PART_NAMES: tuple[PartName, ...] = ("usage", "row", "content")  # deleting a part also deletes those after it
PART_LABELS = MappingProxyType({"usage": "usage record", "row": "log row", "content": "content"})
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


def read_metadata(row: bytes) -> dict[str, Any]:
    """Return `details.metadata` of a `row` part, or {} if it has none or cannot be read."""
    try:
        metadata = msgspec.json.decode(row)["details"]["metadata"]
    except (ValueError, KeyError, TypeError, RecursionError):
        return {}
    return metadata if isinstance(metadata, dict) else {}


class Balance(Struct, frozen=True, omit_defaults=True):
    """A digest of the usage totals and the spend, which keeps them verifiable once their records are gone."""

    size: int  # of the ledger. The digest includes what that many entries added
    digest: str
    totals_from_us: int = 0  # retention has deleted the totals before this
    was_changed: bool = False  # the figures already failed to fit the records


class Purge(Struct, frozen=True, omit_defaults=True):
    """A declaration of what is about to be deleted, and why. An `upgrade` only records the first balance."""

    reason: Literal["retention", "cleanup", "erasure", "upgrade"]
    part: PartName | Literal["totals", "jobs"]  # the parts of a record after this one are deleted too
    records: int
    # It covers either the records of these types from before this time, or the content at these ranges of positions.
    log_types: tuple[str, ...] = ()
    before_us: int = 0
    ranges: tuple[tuple[int, int], ...] = ()
    balance: Balance | None = None

    def covers(self, part: PartName, log_type: str, timestamp_us: int) -> bool:
        """Return whether it deletes this part of a record by the record's type and time."""
        takes_part = self.part in PART_NAMES[: PART_NAMES.index(part) + 1]
        return takes_part and log_type in self.log_types and timestamp_us < self.before_us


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
        in_order = self.by_position.values()
        self.by_time = [each for each in in_order if each.purge.log_types]
        self.balance = next((each.purge.balance for each in reversed(in_order) if each.purge.balance), None)
        self._ranges = list(_disjoint(in_order))

    def cover(self, position: int, leaf: Leaf, part: PartName) -> bool:
        """Return whether a later purge deleted this part of an entry."""
        if position in self.by_position:
            return False  # purges stay for ever
        if part == "content" and self.listing(position) is not None:
            return True
        later = takewhile(lambda each: each.position > position, reversed(self.by_time))
        return any(each.purge.covers(part, leaf.log_type, leaf.timestamp_us) for each in later)

    def listing(self, position: int) -> int | None:
        """Return the position of the purge whose ranges include an entry, or None if there is none."""
        if index := bisect_right(self._ranges, position, key=lambda each: each[0]):
            _, last, purge_position = self._ranges[index - 1]
            if position <= last:
                return purge_position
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
