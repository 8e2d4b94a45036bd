"""A body as a tree of pieces, so that what the next turn repeats is masked and stored only once.

A piece's text has a NUL where each of its children belongs, and JSON has no NUL of its own. Filling the holes gives
back the exact bytes. The cuts follow the JSON, and so suit every protocol.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain

from msgspec import Struct

from counterfoil.records.masking import Masker
from counterfoil.wire import jsontext

HOLE = b"\0"

_SPLIT_FROM = 512  # bytes
_MIN_PIECE = 128  # a smaller one costs more to refer to than to repeat
_MAX_DEPTH = 8  # the data of an image in a tool's result
_USUAL_GROUP = 8
_LARGEST_GROUP = 32
_GENERATION_BYTES = 16 << 20
_ENTRY_BYTES = 400


class Piece(Struct, frozen=True, array_like=True, gc=False):
    digest: bytes
    text: bytes
    children: "tuple[Piece, ...]" = ()
    size: int = 0  # with its holes filled

    @classmethod
    def of(cls, text: bytes, children: Sequence["Piece"] = ()) -> "Piece":
        hashed = fill(text, [HOLE + child.digest for child in children]) if children else text
        size = len(text) + sum(child.size - 1 for child in children)
        return cls(hashlib.sha256(hashed).digest(), text, tuple(children), size)

    def whole(self) -> bytes:
        return fill(self.text, [child.whole() for child in self.children])


Entry = tuple[bytes, Piece]  # a piece, and the punctuation before it


def fill(text: bytes, fillings: Iterable[bytes]) -> bytes:
    return b"".join(chain.from_iterable(zip(text.split(HOLE), chain(fillings, [b""]), strict=True)))


class Splitter:
    """Remembers what it has lately split and masked. Any thread may use it."""

    def __init__(self, masker: Masker | None) -> None:
        self._masker = masker
        self._recent: dict[tuple[int, bytes], Piece] = {}
        self._older: dict[tuple[int, bytes], Piece] = {}
        self._recent_bytes = 0

    def split(self, value: bytes, depth: int = 0) -> Piece:
        """`value` must be valid JSON."""
        if len(value) >= _SPLIT_FROM and depth < _MAX_DEPTH:
            start = b"".join(value[:64].split())
            if start.startswith(b"{"):
                return self._object(value, depth)
            if start.startswith((b"[{", b'["')):
                return self._list(value, depth)
        return Piece.of(self._masked(value))

    def _remembered(self, value: bytes, depth: int) -> Piece:
        key = depth, value
        if piece := self._recent.get(key):
            return piece
        piece = self._older.get(key) or self.split(value, depth)
        if len(value) < _GENERATION_BYTES:
            self._recent[key] = piece
            self._recent_bytes += len(value) + _ENTRY_BYTES
            if self._recent_bytes > _GENERATION_BYTES:
                self._older, self._recent, self._recent_bytes = self._recent, {}, 0
        return piece

    def _object(self, value: bytes, depth: int) -> Piece:
        texts, children, copied = [], [], 0
        for name, (start, end) in jsontext.member_spans(value):
            # A secret stays beside its name, which is what gives it away.
            if end - start >= _MIN_PIECE and not (self._masker and self._masker.names.of_field(name)):
                # A list is new on each turn, though few of its elements are.
                split = self.split if value.startswith(b"[", start) else self._remembered
                texts.append(value[copied:start])
                children.append(split(value[start:end], depth + 1))
                copied = end
        return Piece.of(self._masked(HOLE.join([*texts, value[copied:]])), children)

    def _list(self, value: bytes, depth: int) -> Piece:
        entries, copied = [], 0
        for start, end in jsontext.element_spans(value):
            entries.append((value[copied:start], self._remembered(value[start:end], depth + 1)))
            copied = end
        while len(entries) > _USUAL_GROUP:
            entries = [(b"", _joined(group)) for group in _groups(entries)]
        return _joined(entries, self._masked(value[copied:]))

    def _masked(self, text: bytes) -> bytes:
        return self._masker.json(text) if self._masker else text


def _groups(entries: list[Entry]) -> Iterator[list[Entry]]:
    """Content decides where a group ends, so adding or dropping a message leaves the other groups as they were."""
    group: list[Entry] = []
    for entry in entries:
        group.append(entry)
        if len(group) == _LARGEST_GROUP or (len(group) > 1 and entry[1].digest[0] % _USUAL_GROUP == 0):
            yield group
            group = []
    if group:
        yield group


def _joined(entries: list[Entry], ending: bytes = b"") -> Piece:
    texts: list[bytes] = []
    children: list[Piece] = []
    for lead, piece in entries:
        if piece.size < _MIN_PIECE:
            texts += [lead, piece.text]
            children += piece.children
        else:
            texts += [lead, HOLE]
            children.append(piece)
    return Piece.of(b"".join([*texts, ending]), children)
