"""The evidence bundle format, and its verification, which needs nothing but the file.

A bundle is JSON Lines. Its entries and subtrees, in order, make up the whole tree of its checkpoint.
"""

import codecs
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from typing import Annotated, BinaryIO

import msgspec
from msgspec import Meta, Struct

from counterfoil.core.clock import iso
from counterfoil.ledger.errors import Tampered, Unverifiable
from counterfoil.ledger.leaf import PART_NAMES, DeclaredPurge, Entry, Leaf, Purges
from counterfoil.ledger.verifier import LedgerVerifier, Report, TrustAnchors, entry_error, signed_checkpoint
from counterfoil.records.blobs import HOLE, blob_digest

FORMAT = "counterfoil-bundle"
VERSION = 1

Hash = Annotated[bytes, Meta(min_length=32, max_length=32)]

MAX_LINE = 1 << 30
_MAX_HEADER = 1 << 16


class Period(Struct, frozen=True):
    """A range of the times at which entries were written. Both ends are inclusive, and None is unbounded."""

    start_us: int | None
    end_us: int | None

    def starts_after(self, logged_us: int) -> bool:
        return self.start_us is not None and logged_us < self.start_us

    def ends_before(self, logged_us: int) -> bool:
        return self.end_us is not None and self.end_us < logged_us

    def holds(self, logged_us: int) -> bool:
        return not (self.starts_after(logged_us) or self.ends_before(logged_us))


class Header(Struct, forbid_unknown_fields=True):
    """The first line of a bundle: its signed checkpoint, and the run or period that it covers."""

    format: str
    version: int
    key: str
    checkpoint: str
    run: str | None
    period: Period | None
    bodies: bool


class _Line(Struct, omit_defaults=True, forbid_unknown_fields=True):
    pass


class PurgeLine(_Line, tag="purge"):
    """The log row of a purge. These come before all entries."""

    index: int
    row: str


class SubtreeLine(_Line, tag="subtree"):
    """The hash of a subtree whose entries the bundle leaves out."""

    level: Annotated[int, Meta(ge=0, le=62)]
    hash: Hash


class BlobLine(_Line, tag="piece"):  # the tag is part of the format
    """One blob of a request or a response. It comes after its children."""

    text: str = ""
    data: bytes = b""  # in place of text that is not UTF-8
    children: tuple[Hash, ...] = ()

    @classmethod
    def of(cls, text: bytes, children: tuple[bytes, ...]) -> "BlobLine":
        try:
            return cls(text=text.decode(), children=children)
        except UnicodeDecodeError:
            return cls(data=text, children=children)

    def digest(self) -> bytes | None:
        """Return the blob's digest, or None if it has not exactly one child for each hole."""
        text = self.text.encode() + self.data
        return blob_digest(text, self.children) if text.count(HOLE) == len(self.children) else None


class EntryLine(_Line, tag="entry"):
    """A ledger entry: its leaf, and those of its parts that are included."""

    index: int
    leaf: bytes
    usage: str | None = None
    row: str | None = None
    content: str | None = None


class EndLine(_Line, tag="end"):
    """The last line, which shows that the file is complete."""


Line = PurgeLine | SubtreeLine | BlobLine | EntryLine | EndLine


def encode(line: Header | Line) -> bytes:
    return msgspec.json.encode(line) + b"\n"


class _Versioned(msgspec.Struct):
    format: str
    version: int


class _Usage(msgspec.Struct):
    correlation_id: str
    session_id: str | None = None


class _Content(msgspec.Struct):
    request: bytes | None = None
    response: bytes | None = None


def check_bundle(file: BinaryIO, trust: TrustAnchors, advance: Callable[[int], None]) -> Report:
    """Verify a bundle, or raise `Tampered` or `Unverifiable`. `advance` is called with each count of bytes read."""
    header = _header(first := file.readline(_MAX_HEADER))
    advance(len(first))
    checkpoint = signed_checkpoint(header.key, header.checkpoint, trust)
    if trust.kept and trust.kept.size > checkpoint.size:
        raise Tampered(
            f"It has {checkpoint.size:,} entries, and the kept checkpoint has {trust.kept.size:,}. "
            "The ledger was rolled back, unless the bundle is older than that checkpoint."
        )
    lines, purges = _lines(file, advance), []
    while isinstance(line := next(lines), PurgeLine):
        purges.append(DeclaredPurge.read(line.index, line.row.encode()))
    verifier = LedgerVerifier(Purges(purges), [checkpoint], trust)
    walk = _BundleWalk(header, verifier, {purge.position for purge in purges})
    for each in chain([line], lines):
        walk.add(each)
    report = walk.finish()
    if report.size != checkpoint.size:
        raise Tampered(f"It has {report.size:,} entries, and its checkpoint has {checkpoint.size:,}.")
    if trust.key:
        report.established.append("Its checkpoint is signed by the given key.")
    return report


class _BundleWalk:
    def __init__(self, header: Header, verifier: LedgerVerifier, purge_positions: set[int]) -> None:
        self._header = header
        self._verifier = verifier
        self._purge_positions = purge_positions
        self._blobs: set[bytes] = set()
        self._unused: set[bytes | None] = set()  # blobs that no entry refers to yet. None is a broken one
        self._logged_us: int | None = None  # of the last entry shown
        self._gap_from: int | None = None  # where leaves were skipped that may lie in the period

    def add(self, line: Line) -> None:
        match line:
            case EntryLine():
                self._entry(Entry(line.index, line.leaf, _utf8(line.usage), _utf8(line.row), _utf8(line.content)))
            case SubtreeLine():
                period = self._header.period
                if period and self._gap_from is None and not self._is_past(period):
                    self._gap_from = self._verifier.tree.size
                self._verifier.skip(line.level, line.hash)
            case BlobLine():
                digest = line.digest() if self._blobs.issuperset(line.children) else None
                self._blobs.update(filter(None, [digest]))
                self._unused.difference_update(line.children)
                self._unused.add(digest)
            case PurgeLine():
                raise Unverifiable("A purge comes after the first entry.")

    def finish(self) -> Report:
        self._close_gap(None)
        report, header = self._verifier.finish(), self._header
        if self._unused:
            raise Tampered("It holds content that belongs to none of its records.")
        if period := header.period:
            start = iso(period.start_us) or "the start"
            end = period.end_us if self._is_past(period) else self._logged_us
            if period.starts_after(self._logged_us or 0):
                report.not_established.append(f"Anything about its period, which starts after its last entry: {start}.")
            else:
                report.established.append(f"No entry written from {start} to {iso(end)} is left out.")
        else:
            if not report.records:
                raise Tampered("It holds no record of the run that it names.")
            report.established.append(f"Its records belong to the run {header.run}.")
            report.not_established.append("That these are all of the run's records. A period's bundle shows that.")
        if report.records < report.size:
            report.not_established.append("That there were no other purges among the entries that it does not show.")
        if not header.bodies:
            report.not_established.append("Anything about requests and responses. It was exported without --bodies.")
        return report

    def _entry(self, entry: Entry) -> None:
        header, leaf = self._header, self._verifier.next_leaf(entry)
        self._close_gap(leaf)
        self._logged_us = leaf.logged_us
        is_included = (
            header.period.holds(leaf.logged_us) if header.period else entry.position not in self._purge_positions
        )
        self._verifier.add(entry, leaf, (PART_NAMES if header.bodies else PART_NAMES[:2]) if is_included else ())
        try:
            if is_included and not header.period:
                usage = msgspec.json.decode(entry.usage or b"", type=_Usage)
                if header.run is None or header.run not in (usage.correlation_id, usage.session_id):
                    raise entry_error(entry, "it is not of the run that the bundle names")
            if entry.content:
                content = msgspec.json.decode(entry.content, type=_Content)
                bodies = set(filter(None, (content.request, content.response)))
                if not bodies <= self._blobs:
                    raise entry_error(entry, "its request or its response was changed or left out")
                self._unused -= bodies
        except msgspec.DecodeError:
            raise entry_error(entry, "it is not a record") from None

    def _is_past(self, period: Period) -> bool:
        return self._logged_us is not None and period.ends_before(self._logged_us)

    def _close_gap(self, following: Leaf | None) -> None:
        period, gap_from, self._gap_from = self._header.period, self._gap_from, None
        if period and gap_from is not None and not (following and period.starts_after(following.logged_us)):
            raise Tampered(f"Entries from {gap_from} on are left out, and may belong to its period.")


def _utf8(part: str | None) -> bytes | None:
    return None if part is None else part.encode()


def _header(line: bytes) -> Header:
    if not (line := line.removeprefix(codecs.BOM_UTF8)).strip():
        raise Unverifiable("It is empty.")
    try:
        versioned = msgspec.json.decode(line, type=_Versioned)
        if versioned.format == FORMAT and versioned.version == VERSION:
            return msgspec.json.decode(line, type=Header)
        if versioned.format == FORMAT:
            raise Unverifiable(f"It is a bundle of version {versioned.version}. Upgrade Counterfoil.")
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        if FORMAT.encode() in line[:40]:
            raise Unverifiable("Its first line is cut short or damaged.") from None
    raise Unverifiable("It is neither an evidence bundle nor an export of SDK records.")


def _lines(file: BinaryIO, advance: Callable[[int], None]) -> Iterator[Line]:
    """Yield every line after the header, including the end line."""
    decode, has_ended = msgspec.json.Decoder(Line).decode, False
    for number, text in enumerate(iter(partial(file.readline, MAX_LINE), b""), 2):
        advance(len(text))
        if text.isspace():
            continue
        if has_ended:
            raise Unverifiable(f"Line {number} comes after its end.")
        try:
            line = decode(text)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            raise Unverifiable(f"Line {number} is cut short or damaged.") from None
        has_ended = isinstance(line, EndLine)
        yield line
    if not has_ended:
        raise Unverifiable("It is cut short: its last line is missing.")
