"""A body as a tree of pieces, so that what the next turn repeats is masked and stored only once.

A piece's text has a NUL where each of its children belongs, and JSON has no NUL of its own. Filling the holes gives
back the exact bytes.
"""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import chain

from msgspec import Struct

HOLE = b"\0"


class Piece(Struct, frozen=True, array_like=True, eq=False, gc=False):
    digest: bytes
    text: bytes
    children: "tuple[Piece, ...]" = ()
    size: int = 0  # with its holes filled

    @classmethod
    def of(cls, text: bytes, children: Sequence["Piece"] = ()) -> "Piece":
        if not children:
            return cls(digest_of_piece(text, ()), text, (), len(text))
        size = len(text) + sum(child.size - 1 for child in children)
        return cls(digest_of_piece(text, [child.digest for child in children]), text, tuple(children), size)

    def whole(self) -> bytes:
        return fill(self.text, [child.whole() for child in self.children])


def digest_of_piece(text: bytes, children: Sequence[bytes]) -> bytes:
    """Takes the digests of its children, one for each hole."""
    return hashlib.sha256(fill(text, [HOLE + child for child in children]) if children else text).digest()


def fill(text: bytes, fillings: Iterable[bytes]) -> bytes:
    return b"".join(chain.from_iterable(zip(text.split(HOLE), chain(fillings, [b""]), strict=True)))
