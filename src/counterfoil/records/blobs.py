"""Request and response bodies as trees of blobs, so that what a later turn repeats is masked and stored only once.

A blob's text has a NUL byte, called a hole, where each of its children belongs. JSON has no NUL of its own, so filling
the holes restores the exact bytes. `BodySplitter` builds the trees, and `BodyReader` reads stored ones.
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

_SPLIT_FROM = 512  # bytes
_MIN_BLOB = 128  # a smaller one costs more to refer to than to repeat
_MAX_DEPTH = 8  # the data of an image in a tool's result
_USUAL_GROUP = 8
_LARGEST_GROUP = 32
_KEY_BYTES = 8 << 10  # the start of a list, which identifies a conversation in the cache
_CACHE_BYTES = 8 << 20

# Stored JSON has no NaN of its own, so a NaN in each hole makes the parser call back for its value.
_MARK = b"NaN"
_BEFORE_A_VALUE = (b"[", b",", b":")


class Blob(Struct, frozen=True, array_like=True, eq=False, gc=False):
    """One node of a body's tree. The journal stores its fields by position, so never reorder them."""

    digest: bytes
    text: bytes
    children: "tuple[Blob, ...]" = ()
    size: int = 0  # with its holes filled

    @classmethod
    def of(cls, text: bytes, children: Sequence["Blob"] = ()) -> "Blob":
        if not children:
            return cls(blob_digest(text, ()), text, (), len(text))
        size = len(text) + sum([child.size for child in children]) - len(children)
        return cls(blob_digest(text, [child.digest for child in children]), text, tuple(children), size)

    def assemble(self) -> bytes:
        return fill(self.text, [child.assemble() for child in self.children]) if self.children else self.text


def blob_digest(text: bytes, children: Sequence[bytes]) -> bytes:
    """Return the SHA-256 of a blob, given its text and the digest of the child in each hole."""
    return hashlib.sha256(fill(text, [HOLE + child for child in children]) if children else text).digest()


def fill(text: bytes, fillings: Iterable[bytes]) -> bytes:
    return b"".join(chain.from_iterable(zip(text.split(HOLE), chain(fillings, [b""]), strict=True)))


Entry = tuple[bytes, Blob]  # a blob, with the punctuation before it


class _Group(NamedTuple):
    blob: Blob
    end: int  # the number of entries in it and before it


class _List(NamedTuple):
    text: bytes
    entries: list[Entry]
    ends: list[int]
    groups: list[_Group]  # of its entries
    blob: Blob


_NO_LIST = _List(b"", [], [], [], Blob.of(b""))


class BodySplitter:
    """Splits JSON bodies into masked blobs. The splits follow the JSON's structure, and so suit every protocol.

    Recent results are cached, so a turn of a conversation costs only as much as what is new in it.
    """

    def __init__(self, mask: Callable[[bytes], bytes], needs_its_name: Callable[[str], object]) -> None:
        self._mask = mask
        self._needs_its_name = needs_its_name
        self.clear_caches()

    def clear_caches(self) -> None:
        self._blobs = SizedCache[Blob](2 * _CACHE_BYTES)
        self._lists = SizedCache[_List](_CACHE_BYTES)

    def split(self, value: bytes, depth: int = 0) -> Blob:
        """Split `value`, which must be valid JSON."""
        if len(value) >= _SPLIT_FROM and depth < _MAX_DEPTH:
            start = b"".join(value[:64].split())
            if start.startswith(b"{"):
                return self._object(value, jsontext.member_spans(value), depth)
            if start.startswith((b"[{", b'["')):
                return self._list(value, depth)
        return Blob.of(self._mask(value))

    def split_parsed(self, value: bytes, members: Members) -> Blob | None:
        """Split an object without parsing it again. Return None if `members` are not exactly its members."""
        spans = jsontext.member_spans(value, members) if len(value) >= _SPLIT_FROM else None
        return self._object(value, spans, 0) if spans else None

    def known_bytes(self, members: Members) -> int:
        """Return a quick lower bound on how many bytes of an object have been masked before."""
        starts = (self._known_start(memoryview(value)) for value in members.values())
        return sum(earlier.ends[count - 1] for earlier, count in starts if count)

    def _known_start(self, value: memoryview) -> tuple[_List, int]:
        """Find a cached list, and count the leading elements that `value` shares with it."""
        if len(value) < _SPLIT_FROM or not (earlier := self._lists.get(bytes(value[:_KEY_BYTES]))):
            return _NO_LIST, 0

        def differs_by(end: int) -> bool:
            # Compare one more byte, since a number could continue.
            return end >= len(value) or not earlier.text.startswith(value[: end + 1])

        count = max(len(earlier.ends) - 1, 0)  # after the last one, a list that has grown differs
        if count and differs_by(earlier.ends[count - 1]):
            count = bisect_left(earlier.ends, True, hi=count, key=differs_by)
        return earlier, count

    def _split_cached(self, value: bytes, depth: int) -> Blob:
        key = depth, value
        return self._blobs.get(key) or self._blobs.put(key, self.split(value, depth), len(value))

    def _object(self, value: bytes, spans: list[tuple[str, jsontext.Span]], depth: int) -> Blob:
        texts, children, copied = [], [], 0
        for name, (start, end) in spans:
            # A secret must stay beside its name, by which it is recognised.
            if end - start >= _MIN_BLOB and not self._needs_its_name(name):
                split = self.split if value.startswith(b"[", start) else self._split_cached
                texts.append(value[copied:start])
                children.append(split(value[start:end], depth + 1))
                copied = end
        return Blob.of(self._mask(HOLE.join([*texts, value[copied:]])), children)

    def _list(self, value: bytes, depth: int) -> Blob:
        is_outermost = depth == 1  # such as the messages and the tools
        earlier, known = self._known_start(memoryview(value)) if is_outermost else (_NO_LIST, 0)
        if value == earlier.text:
            return earlier.blob
        entries, ends = earlier.entries[:known], earlier.ends[:known]
        copied = ends[-1] if ends else 0
        for start, end in jsontext.element_spans(value, after=copied):
            entries.append((value[copied:start], self._split_cached(value[start:end], depth + 1)))
            ends.append(copied := end)
        groups = self._grouped(entries, [group for group in earlier.groups if group.end <= known])
        blob = _joined(self._top_level(entries, groups), value[copied:])
        if is_outermost:
            self._lists.put(value[:_KEY_BYTES], _List(value, entries, ends, groups, blob), len(value) + 100 * len(ends))
        return blob

    def _top_level(self, entries: list[Entry], groups: list[_Group]) -> list[Entry]:
        """Group the groups of these entries in turn, until few are left."""
        while groups:
            entries = [(b"", group.blob) for group in groups]
            groups = self._grouped(entries, [])
        return entries

    def _grouped(self, entries: list[Entry], first: list[_Group]) -> list[_Group]:
        """Group the entries that follow the `first` groups. A short list gets no groups."""
        if len(entries) <= _USUAL_GROUP:
            return []
        groups, end = first.copy(), first[-1].end if first else 0
        for group in _groups(entries[end:]):
            groups.append(_Group(self._group(group), end := end + len(group)))
        return groups

    def _group(self, entries: list[Entry]) -> Blob:
        key = tuple(entries)
        return self._blobs.get(key) or self._blobs.put(key, _joined(entries), _MIN_BLOB * len(entries))


def _groups(entries: list[Entry]) -> Iterator[list[Entry]]:
    """End groups by their content, so that adding or dropping a message leaves the other groups unchanged."""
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
    for lead, blob in entries:
        if len(blob.text) < _MIN_BLOB and len(blob.children) <= 1:  # also a message around one long text
            texts += [lead, blob.text]
            children += blob.children
        else:
            texts += [lead, HOLE]
            children.append(blob)
    return Blob.of(b"".join([*texts, ending]), children)


def list_parts(blob: Blob) -> list[bytes | Blob]:
    """Return the groups in a list or in a group, and the assembled text between them. Text comes first and last."""
    first, *texts = blob.text.split(HOLE)
    parts: list[bytes | Blob] = []
    pieces = [first]
    for child, after in zip(blob.children, texts, strict=True):
        if pieces[-1].rstrip().endswith(_BEFORE_A_VALUE):
            pieces += child.assemble(), after
        else:
            parts += b"".join(pieces), child
            pieces = [after]
    return [*parts, b"".join(pieces)]


class _ParsedGroup(list[object]):
    """Some of a list's elements. Its text starts with a bracket or a comma, and is not closed."""


class BodyReader:
    """Reads stored bodies from their blobs. What many requests repeat is parsed once, and shared between them."""

    def __init__(self) -> None:
        self.blobs: dict[int, tuple[bytes, list[int]]] = {}  # by id: the text, and the ids of the children
        self._values: dict[int, object] = {}
        self._groups: dict[int, _ParsedGroup] = {}

    def assemble(self, blob: int) -> bytes:
        text, children = self.blobs[blob]
        return fill(text, map(self.assemble, children)) if children else text

    def value(self, root: int) -> object:
        """Parse the body with this root blob. Parts of the result are shared, so the caller must not change it."""
        text, children = self.blobs[root]
        if children and text.lstrip().startswith(b"{"):
            return _parsed(text.replace(HOLE, _MARK), map(self._member, children))
        return self._member(root)

    def _member(self, blob: int) -> object:
        if blob not in self._values:
            text, children = self.blobs[blob]
            is_cut_list = children and text.lstrip().startswith((b"[", HOLE))
            self._values[blob] = self._elements(blob, b"") if is_cut_list else jsontext.loads(self.assemble(blob))
        return self._values[blob]

    def _group(self, blob: int) -> _ParsedGroup:
        if blob not in self._groups:
            self._groups[blob] = _ParsedGroup(self._elements(blob, b"]"))
        return self._groups[blob]

    def _elements(self, blob: int, ending: bytes) -> list[object]:
        text, children = self.blobs[blob]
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
