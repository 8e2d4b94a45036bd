"""A body as a tree of pieces, so that what the next turn repeats is masked and stored only once.

A piece's text has a NUL where each of its children belongs, and JSON has no NUL of its own. Filling the holes gives
back the exact bytes.

Cuts a body into masked pieces. The cuts follow the JSON, and so suit every protocol.

Stored bodies as values. What many requests repeat is parsed once, and is the same object in each of them.
"""

import hashlib
import json
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from msgspec import Struct

from counterfoil.core.cache import SizedCache
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import Members

HOLE = b"\0"


class Blob(Struct, frozen=True, array_like=True, eq=False, gc=False):
    digest: bytes
    text: bytes
    children: "tuple[Blob, ...]" = ()
    size: int = 0  # with its holes filled

    @classmethod
    def of(cls, text: bytes, children: Sequence["Blob"] = ()) -> "Blob":
        if not children:
            return cls(blob_digest(text, ()), text, (), len(text))
        size = len(text) + sum(child.size - 1 for child in children)
        return cls(blob_digest(text, [child.digest for child in children]), text, tuple(children), size)

    def assemble(self) -> bytes:
        return fill(self.text, [child.assemble() for child in self.children])


def blob_digest(text: bytes, children: Sequence[bytes]) -> bytes:
    """Takes the digests of its children, one for each hole."""
    return hashlib.sha256(fill(text, [HOLE + child for child in children]) if children else text).digest()


def fill(text: bytes, fillings: Iterable[bytes]) -> bytes:
    return b"".join(chain.from_iterable(zip(text.split(HOLE), chain(fillings, [b""]), strict=True)))


_SPLIT_FROM = 512  # bytes
_MIN_PIECE = 128  # a smaller one costs more to refer to than to repeat
_MAX_DEPTH = 8  # the data of an image in a tool's result
_USUAL_GROUP = 8
_LARGEST_GROUP = 32
_TELLING_BYTES = 8 << 10  # of a list's start, which tell one conversation from another
_GENERATION_BYTES = 8 << 20

Entry = tuple[bytes, Blob]  # a piece, and the punctuation before it


class _Group(NamedTuple):
    piece: Blob
    end: int  # the number of entries in it and before it


class _List(NamedTuple):
    text: bytes
    entries: list[Entry]
    ends: list[int]
    groups: list[_Group]  # of its entries


_NO_LIST = _List(b"", [], [], [])


class BodySplitter:
    """Remembers what it has lately done, so a turn costs what is new in it."""

    def __init__(self, mask: Callable[[bytes], bytes], needs_its_name: Callable[[str], object]) -> None:
        self._mask = mask
        self._needs_its_name = needs_its_name
        self._pieces = SizedCache[Blob](2 * _GENERATION_BYTES)
        self._lists = SizedCache[_List](_GENERATION_BYTES)

    def split(self, value: bytes, depth: int = 0) -> Blob:
        """`value` must be valid JSON."""
        if len(value) >= _SPLIT_FROM and depth < _MAX_DEPTH:
            start = b"".join(value[:64].split())
            if start.startswith(b"{"):
                return self._object(value, jsontext.member_spans(value), depth)
            if start.startswith((b"[{", b'["')):
                return self._list(value, depth)
        return Blob.of(self._mask(value))

    def split_parsed(self, value: bytes, members: Members) -> Blob | None:
        """Spares parsing an object again. None if these are not exactly its members."""
        spans = jsontext.member_spans(value, members) if len(value) >= _SPLIT_FROM else None
        return self._object(value, spans, 0) if spans else None

    def known_bytes(self, members: Members) -> int:
        """At least this much of an object has been masked before. Finding that out is quick."""
        starts = (self._known_start(memoryview(value)) for value in members.values())
        return sum(earlier.ends[count - 1] for earlier, count in starts if count)

    def _known_start(self, value: memoryview) -> tuple[_List, int]:
        """An earlier list, and how many of its first elements this one has too."""
        if len(value) < _SPLIT_FROM or not (earlier := self._lists.get(bytes(value[:_TELLING_BYTES]))):
            return _NO_LIST, 0

        def differs_by(end: int) -> bool:
            # With the byte after it, or a number could go on.
            return end >= len(value) or not earlier.text.startswith(value[: end + 1])

        count = max(len(earlier.ends) - 1, 0)  # after the last one, a list that has grown differs
        if count and differs_by(earlier.ends[count - 1]):
            count = bisect_left(earlier.ends, True, hi=count, key=differs_by)
        return earlier, count

    def _remembered(self, value: bytes, depth: int) -> Blob:
        key = depth, value
        return self._pieces.get(key) or self._pieces.put(key, self.split(value, depth), len(value))

    def _object(self, value: bytes, spans: list[tuple[str, jsontext.Span]], depth: int) -> Blob:
        texts, children, copied = [], [], 0
        for name, (start, end) in spans:
            # A secret stays beside its name, which is what gives it away.
            if end - start >= _MIN_PIECE and not self._needs_its_name(name):
                split = self.split if value.startswith(b"[", start) else self._remembered
                texts.append(value[copied:start])
                children.append(split(value[start:end], depth + 1))
                copied = end
        return Blob.of(self._mask(HOLE.join([*texts, value[copied:]])), children)

    def _list(self, value: bytes, depth: int) -> Blob:
        is_outermost = depth == 1  # such as the messages and the tools
        earlier, known = self._known_start(memoryview(value)) if is_outermost else (_NO_LIST, 0)
        entries, ends = earlier.entries[:known], earlier.ends[:known]
        copied = ends[-1] if ends else 0
        for start, end in jsontext.element_spans(value, after=copied):
            entries.append((value[copied:start], self._remembered(value[start:end], depth + 1)))
            ends.append(copied := end)
        groups = self._grouped(entries, [group for group in earlier.groups if group.end <= known])
        if is_outermost:
            self._lists.put(value[:_TELLING_BYTES], _List(value, entries, ends, groups), len(value) + 100 * len(ends))
        while groups:
            entries = [(b"", group.piece) for group in groups]
            groups = self._grouped(entries, [])
        return _joined(entries, self._mask(value[copied:]))

    def _grouped(self, entries: list[Entry], first: list[_Group]) -> list[_Group]:
        """Goes on from the `first` groups. A short list has none."""
        if len(entries) <= _USUAL_GROUP:
            return []
        groups, end = first.copy(), first[-1].end if first else 0
        for group in _groups(entries[end:]):
            groups.append(_Group(self._group(group), end := end + len(group)))
        return groups

    def _group(self, entries: list[Entry]) -> Blob:
        key = tuple(entries)
        return self._pieces.get(key) or self._pieces.put(key, _joined(entries), _MIN_PIECE * len(entries))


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


def _joined(entries: list[Entry], ending: bytes = b"") -> Blob:
    texts: list[bytes] = []
    children: list[Blob] = []
    for lead, piece in entries:
        if len(piece.text) < _MIN_PIECE and len(piece.children) <= 1:  # also a message around one long text
            texts += [lead, piece.text]
            children += piece.children
        else:
            texts += [lead, HOLE]
            children.append(piece)
    return Blob.of(b"".join([*texts, ending]), children)


# Stored JSON has no NaN of its own, so the parser tells us of each hole as it gets there.
_MARK = b"NaN"
_BEFORE_A_VALUE = (b"[", b",", b":")


class _ParsedGroup(list[object]):
    """Some of a list's elements. Its text starts with a bracket or a comma, and is not closed."""


class BodyReader:
    def __init__(self) -> None:
        self.blobs: dict[int, tuple[bytes, list[int]]] = {}  # by id: the text, and the ids of the children
        self._values: dict[int, object] = {}
        self._groups: dict[int, _ParsedGroup] = {}

    def assemble(self, piece: int) -> bytes:
        text, children = self.blobs[piece]
        return fill(text, map(self.assemble, children)) if children else text

    def value(self, root: int) -> object:
        """Nobody may change it."""
        text, children = self.blobs[root]
        if children and text.lstrip().startswith(b"{"):
            return _parsed(text.replace(HOLE, _MARK), map(self._member, children))
        return self._member(root)

    def _member(self, piece: int) -> object:
        if piece not in self._values:
            text, children = self.blobs[piece]
            is_cut_list = children and text.lstrip().startswith((b"[", HOLE))
            self._values[piece] = self._elements(piece, b"") if is_cut_list else jsontext.loads(self.assemble(piece))
        return self._values[piece]

    def _group(self, piece: int) -> _ParsedGroup:
        if piece not in self._groups:
            self._groups[piece] = _ParsedGroup(self._elements(piece, b"]"))
        return self._groups[piece]

    def _elements(self, piece: int, ending: bytes) -> list[object]:
        text, children = self.blobs[piece]
        fillings, groups = [], []
        for before, child in zip(text.split(HOLE), children, strict=False):
            if before.rstrip().endswith(_BEFORE_A_VALUE):
                fillings.append(self.assemble(child))
            else:
                fillings.append(b"," + _MARK)
                groups.append(self._group(child))
        elements: list[object] = []
        parts: list[object] = _parsed(b"[" + fill(text, fillings).lstrip()[1:] + ending, iter(groups))
        for part in parts:
            elements += part if isinstance(part, _ParsedGroup) else [part]
        return elements


def _parsed(text: bytes, marked: Iterator[object]) -> Any:
    return json.loads(text.decode(errors="replace"), parse_constant=lambda _: next(marked, None))
