"""Explains a request that is not in the recording, by the first message in which it differs from the nearest."""

import difflib
import json
from collections.abc import Iterator
from itertools import islice, takewhile, zip_longest

from counterfoil.texts import shared_start
from counterfoil.wire.jsontext import JsonObject

_IN_ORDER = ("model", "system", "instructions", "messages", "input", "tools")
_MAX_LINES, _MAX_WIDTH, _LEAD = 40, 160, 60
_COMPARED_LINES = 400  # difflib is quadratic
_ABSENT = object()


def likeness(recorded: JsonObject, asked: JsonObject) -> tuple[int, int]:
    """How many parts at the start agree, and then how few differ."""
    agreements = [old == new for _, old, new in _pairs(recorded, asked)]
    return sum(takewhile(bool, agreements)), -agreements.count(False)


def first_diff(recorded: JsonObject, asked: JsonObject) -> Iterator[str]:
    name, old, new = next(
        (pair for pair in _pairs(recorded, asked) if pair[1] != pair[2]), ("the body", recorded, asked)
    )
    before, after = (list(_lines(side, "")) if side is not _ABSENT else [] for side in (old, new))
    same = sum(takewhile(bool, map(str.__eq__, before, after)))
    offset = shared_start(before[same], after[same]) if same < min(len(before), len(after)) else 0
    before, after = (
        [_excerpt(line, offset * (place == same)) for place, line in _near(lines, same)] for lines in (before, after)
    )
    yield f"It first differs in {name}:"
    diff = difflib.unified_diff(before, after, "recorded", "this run", lineterm="", n=2)
    yield from islice((line for line in diff if not line.startswith("@@")), _MAX_LINES)


def _pairs(recorded: JsonObject, asked: JsonObject) -> Iterator[tuple[str, object, object]]:
    for name in (*_IN_ORDER, *sorted((recorded.keys() | asked.keys()) - set(_IN_ORDER))):
        old, new = recorded.get(name, _ABSENT), asked.get(name, _ABSENT)
        if isinstance(old, list) and isinstance(new, list):
            for place, pair in enumerate(zip_longest(old, new, fillvalue=_ABSENT)):
                yield f"{name}[{place}]", *pair
        elif old is not _ABSENT or new is not _ABSENT:
            yield name, old, new


def _lines(value: object, path: str) -> Iterator[str]:
    """A text keeps its own lines."""
    if isinstance(value, dict) and value:
        for name in sorted(value):
            yield from _lines(value[name], f"{path}.{name}".lstrip("."))
    elif isinstance(value, list) and value:
        for place, each in enumerate(value):
            yield from _lines(each, f"{path}[{place}]")
    elif isinstance(value, str) and "\n" in value:
        yield f"{path}:"
        yield from (f"  {line}" for line in value.split("\n"))
    else:
        yield f"{path}: {json.dumps(value, ensure_ascii=False)}".removeprefix(": ")


def _near(lines: list[str], place: int) -> Iterator[tuple[int, str]]:
    return islice(enumerate(lines), max(place - 2, 0), place + _COMPARED_LINES)


def _excerpt(line: str, offset: int) -> str:
    start = offset - _LEAD if offset > _MAX_WIDTH - _LEAD else 0
    return "..." * (start > 0) + line[start : start + _MAX_WIDTH] + "..." * (len(line) > start + _MAX_WIDTH)
