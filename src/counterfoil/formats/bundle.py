"""An evidence bundle, line by line. Its entries and subtrees, in order, make up the whole tree of its checkpoint."""

from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from counterfoil.records.pieces import HOLE, digest_of_piece

FORMAT = "counterfoil-bundle"
VERSION = 1

Hash = Annotated[bytes, Meta(min_length=32, max_length=32)]


class Period(Struct, frozen=True):
    """Of the times at which entries were written. Both ends count, and None is no end."""

    start_us: int | None
    end_us: int | None

    def starts_after(self, logged_us: int) -> bool:
        return self.start_us is not None and logged_us < self.start_us

    def ends_before(self, logged_us: int) -> bool:
        return self.end_us is not None and self.end_us < logged_us

    def holds(self, logged_us: int) -> bool:
        return not (self.starts_after(logged_us) or self.ends_before(logged_us))


class Header(Struct, forbid_unknown_fields=True):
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
    index: int
    row: str


class SubtreeLine(_Line, tag="subtree"):
    level: Annotated[int, Meta(ge=0, le=62)]
    hash: Hash


class PieceLine(_Line, tag="piece"):
    text: str = ""
    data: bytes = b""  # in place of text that is not UTF-8
    children: tuple[Hash, ...] = ()

    @classmethod
    def of(cls, text: bytes, children: tuple[bytes, ...]) -> "PieceLine":
        try:
            return cls(text=text.decode(), children=children)
        except UnicodeDecodeError:
            return cls(data=text, children=children)

    def digest(self) -> bytes | None:
        """None if its holes and its children do not pair up."""
        text = self.text.encode() + self.data
        return digest_of_piece(text, self.children) if text.count(HOLE) == len(self.children) else None


class EntryLine(_Line, tag="entry"):
    index: int
    leaf: bytes
    usage: str | None = None
    row: str | None = None
    content: str | None = None


class EndLine(_Line, tag="end"):
    pass


Line = PurgeLine | SubtreeLine | PieceLine | EntryLine | EndLine


def encode(line: Header | Line) -> bytes:
    return msgspec.json.encode(line) + b"\n"
