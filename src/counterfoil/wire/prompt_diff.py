"""Finds where one request stops continuing another, which is where a prompt cache stops helping."""

import json
from itertools import compress, count, zip_longest
from operator import is_not
from typing import NamedTuple

from counterfoil.core.text import common_prefix_length
from counterfoil.wire.jsontext import JsonObject

# In the order that providers put them into the prompt.
_PARTS = (
    *("model", "prompt_cache_key", "tools", "response_format", "text", "system", "instructions"),
    *("tool_choice", "thinking", "reasoning", "reasoning_effort", "messages", "input"),
)
_GROWING = ("messages", "input")
_MAX_DEPTH = 32
_LEAD, _EXCERPT = 20, 80  # characters
_ABSENT = object()


class Difference(NamedTuple):
    """The first place where two requests differ, with an excerpt from each."""

    path: str
    offset: int | None  # in characters, if both sides are text
    before: str | None  # None if there was nothing
    after: str | None


def first_difference(before: JsonObject, after: JsonObject) -> Difference | None:
    """Return the first difference, or None if `after` only extends or shortens `before`."""
    for name in _PARTS:
        old, new = before.get(name, _ABSENT), after.get(name, _ABSENT)
        if name in _GROWING and isinstance(old, list | str) and isinstance(new, list | str):
            old, new = old[: len(new)], new[: len(old)]
        if found := _compare(old, new, name, 0):
            return found
    return None


def shared_items(one: list[object], other: list[object]) -> int:
    """Count the equal items at the start of two lists. Identical objects are skipped without comparing them."""
    both = min(len(one), len(other))
    start = next(compress(count(), map(is_not, one, other)), both)
    return next((position for position in range(start, both) if one[position] != other[position]), both)


def _compare(old: object, new: object, path: str, depth: int) -> Difference | None:
    if depth < _MAX_DEPTH and isinstance(old, dict) and isinstance(new, dict):
        # A cache marker moves on with every turn, and is no part of the prompt.
        names = [name for name in old | new if name != "cache_control"]
        pairs = [(f"{path}.{name}", old.get(name, _ABSENT), new.get(name, _ABSENT)) for name in names]
    elif depth < _MAX_DEPTH and isinstance(old, list) and isinstance(new, list):
        start = shared_items(old, new)
        places = enumerate(zip_longest(old[start:], new[start:], fillvalue=_ABSENT), start)
        pairs = [(f"{path}[{position}]", *pair) for position, pair in places]
    elif path.endswith(("content", "system")) and {type(old), type(new)} == {str, list}:
        return _compare(_as_blocks(old), _as_blocks(new), path, depth)
    else:
        return None if old == new else _difference(old, new, path)
    for inner_path, inner_old, inner_new in pairs:
        if found := _compare(inner_old, inner_new, inner_path, depth + 1):
            return found
    return None


def _as_blocks(content: object) -> object:
    """Return text as a block, since a client rewrites it so to put a cache marker on it."""
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _difference(old: object, new: object, path: str) -> Difference:
    if isinstance(old, str) and isinstance(new, str):
        offset = common_prefix_length(old, new)
        start = max(offset - _LEAD, 0)
        return Difference(path, offset, old[start : start + _EXCERPT], new[start : start + _EXCERPT])
    before, after = (
        None if side is _ABSENT else json.dumps(side, ensure_ascii=False)[:_EXCERPT] for side in (old, new)
    )
    return Difference(path, None, before, after)
