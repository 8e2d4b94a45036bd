"""What may differ between two requests that count as the same.

Explains a request that is not in the recording, by the first message in which it differs from the nearest.

Finds the recorded call that a request repeats. Each is given once, and equal ones in their order.
"""

import difflib
import json
import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from hashlib import sha256
from itertools import islice, takewhile, zip_longest
from typing import Any

from counterfoil.core.errors import ConfigError
from counterfoil.core.text import canonical, common_prefix_length
from counterfoil.formats.sidecar import NOT_KEPT
from counterfoil.records.record import CapturedCall
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject, as_object

IGNORED = "<ignored>"

# What Claude Code and Codex change from one run to the next by themselves.
_USUAL_FIELDS = (
    *("metadata.user_id", "prompt_cache_key", "client_metadata"),
    *("input.*.id", "input.*.internal_chat_message_metadata_passthrough"),
)
_USUAL_PATTERNS = (
    r"x-anthropic-billing-header:[^\n]*",
    r"Today's date is \d{4}[-/]\d\d[-/]\d\d",
    r"<current_date>[^<]{0,40}</current_date>",
    r"Chunk ID: [0-9a-f]{6}\n",
    r"Wall time:? \d{1,9}(?:\.\d{1,9})? seconds",
)


@dataclass(frozen=True)
class MatchNormalizer:
    fields: Sequence[Sequence[str]]
    patterns: Sequence[re.Pattern[str]]

    @classmethod
    def named(cls, fields: Sequence[str], patterns: Sequence[str], *, with_usual: bool) -> "MatchNormalizer":
        try:
            compiled = [re.compile(pattern) for pattern in (*_USUAL_PATTERNS * with_usual, *patterns)]
        except (re.error, OverflowError) as error:
            raise ConfigError(f"--ignore-pattern: is no regular expression: {error}") from None
        # As a miss names a field, such as messages[0].name, or with dots alone.
        paths = (re.findall(r"[^.\[\]]+", field) for field in (*_USUAL_FIELDS * with_usual, *fields))
        return cls([path for path in paths if path], compiled)

    def removed_from(self, request: JsonObject) -> JsonObject:
        """It changes `request`."""
        for path in self.fields:
            _drop(request, path)
        steady: JsonObject = self._blanked(request) if self.patterns else request
        return steady

    def _blanked(self, value: Any) -> Any:
        if isinstance(value, str):
            for pattern in self.patterns:
                value = pattern.sub(IGNORED, value)
        elif isinstance(value, dict):
            value = {name: self._blanked(each) for name, each in value.items()}
        elif isinstance(value, list):
            value = [self._blanked(each) for each in value]
        return value


def _drop(value: Any, path: Sequence[str]) -> None:
    step, *rest = path
    places = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    for place in [place for place in places if step in ("*", str(place))]:
        if rest:
            _drop(value[place], rest)
        elif isinstance(value, dict):
            if place != "id" or value.keys() - {"id", "type"}:  # a reference is nothing but its id
                del value[place]
        else:
            value[place] = IGNORED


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
    offset = common_prefix_length(before[same], after[same]) if same < min(len(before), len(after)) else 0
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


Route = tuple[str, str]  # a method and a path

_NEAREST_AMONG = 30  # calls on each side of where the replay stands


class RequestMatcher:
    """A recorded request is read only once a request comes that none before it matches."""

    def __init__(self, calls: list[CapturedCall], volatile: MatchNormalizer) -> None:
        self._volatile = volatile
        self._calls = sorted(filter(_can_be_answered, calls), key=lambda call: call.record.timestamp_us)
        self._unread = enumerate(self._calls)
        self._waiting: defaultdict[tuple[Route, bytes], deque[int]] = defaultdict(deque)
        self._unused = set(range(len(self._calls)))

    @property
    def size(self) -> int:
        return len(self._calls)

    def take(self, route: Route, request: bytes) -> CapturedCall | None:
        waiting = self._waiting[self._key(route, request)]
        while not waiting and (unread := next(self._unread, None)):
            place, call = unread
            self._waiting[self._key(_route_of(call), call.request())].append(place)
        if not waiting:
            return None
        self._unused.remove(place := waiting.popleft())
        return self._calls[place]

    def explain(self, route: Route, request: bytes) -> Iterator[str]:
        asked, reached = self._steady(request), min(self._unused, default=self.size)
        places = [place for place, call in enumerate(self._calls) if _route_of(call) == route]
        nearby = sorted(places, key=lambda place: abs(place - reached))[: 2 * _NEAREST_AMONG]
        if not nearby:
            yield "The recording has no call to that route."
            return

        def nearness(place: int) -> tuple[object, ...]:
            agreeing, differing = likeness(self._steady(self._calls[place].request()), asked)
            return differing == 0, place in self._unused, agreeing, differing, -place

        place = max(nearby, key=nearness)
        recorded = self._steady(self._calls[place].request())
        if canonical(recorded) == canonical(asked):
            yield f"It repeats call {place + 1}, and was not made so often when it was recorded."
        elif recorded.keys() & NOT_KEPT:
            yield f"The sidecar did not keep the content of call {place + 1}. See MAX_PAYLOAD_LOG_BYTES."
        else:
            used = "" if place in self._unused else ", which has been answered"
            yield f"The nearest is call {place + 1} of {self.size}{used}."
            yield from first_diff(recorded, asked)

    def _key(self, route: Route, request: bytes) -> tuple[Route, bytes]:
        return route, sha256(canonical(self._steady(request))).digest()

    def _steady(self, request: bytes) -> JsonObject:
        return self._volatile.removed_from(as_object(jsontext.loads(request)))


def _route_of(call: CapturedCall) -> Route:
    return call.record.method, call.record.endpoint


def _can_be_answered(call: CapturedCall) -> bool:
    """Not the gateway's own requests, nor those that were given up before any reply."""
    record = call.record
    was_given_up = (record.status_code == 499 or record.outcome == "interrupted") and not record.metadata.get(
        "streaming"
    )
    return record.parent_request_id is None and not was_given_up
