"""Stored bodies as values. What many requests repeat is parsed once, and is the same object in each of them."""

import json
from collections.abc import Iterator
from typing import Any

from counterfoil.records.pieces import HOLE, fill
from counterfoil.wire import jsontext

# Stored JSON has no NaN of its own, so the parser tells us of each hole as it gets there.
_MARK = b"NaN"
_BEFORE_A_VALUE = (b"[", b",", b":")


class _Group(list[object]):
    """Some of a list's elements. Its text starts with a bracket or a comma, and is not closed."""


class Trees:
    def __init__(self) -> None:
        self.pieces: dict[int, tuple[bytes, list[int]]] = {}  # by id: the text, and the ids of the children
        self._values: dict[int, object] = {}
        self._groups: dict[int, _Group] = {}

    def whole(self, piece: int) -> bytes:
        text, children = self.pieces[piece]
        return fill(text, map(self.whole, children)) if children else text

    def value(self, root: int) -> object:
        """Nobody may change it."""
        text, children = self.pieces[root]
        if children and text.lstrip().startswith(b"{"):
            return _parsed(text.replace(HOLE, _MARK), map(self._member, children))
        return self._member(root)

    def _member(self, piece: int) -> object:
        if piece not in self._values:
            text, children = self.pieces[piece]
            is_cut_list = children and text.lstrip().startswith((b"[", HOLE))
            self._values[piece] = self._elements(piece, b"") if is_cut_list else jsontext.loads(self.whole(piece))
        return self._values[piece]

    def _group(self, piece: int) -> _Group:
        if piece not in self._groups:
            self._groups[piece] = _Group(self._elements(piece, b"]"))
        return self._groups[piece]

    def _elements(self, piece: int, ending: bytes) -> list[object]:
        text, children = self.pieces[piece]
        fillings, groups = [], []
        for before, child in zip(text.split(HOLE), children, strict=False):
            if before.rstrip().endswith(_BEFORE_A_VALUE):
                fillings.append(self.whole(child))
            else:
                fillings.append(b"," + _MARK)
                groups.append(self._group(child))
        elements: list[object] = []
        parts: list[object] = _parsed(b"[" + fill(text, fillings).lstrip()[1:] + ending, iter(groups))
        for part in parts:
            elements += part if isinstance(part, _Group) else [part]
        return elements


def _parsed(text: bytes, marked: Iterator[object]) -> Any:
    return json.loads(text.decode(errors="replace"), parse_constant=lambda _: next(marked, None))
