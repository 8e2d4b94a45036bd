"""Joins the replies of a call's rounds into one.

A stream's text goes out as it comes. Calls wait for the end of their round: only then is it known whether one of them
is a search. If so, the client's calls are not passed on, and the model makes them again once it has the results.

What Messages and Responses share: a reply is a numbered list of parts, some of which are calls.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar

from counterfoil.core.errors import HttpError
from counterfoil.wire import jsontext, sse
from counterfoil.wire.accumulator import StreamAccumulator
from counterfoil.wire.jsontext import BadJson, JsonObject, as_object, as_objects
from counterfoil.wire.request import ModelRequest
from counterfoil.wire.search.calls import SearchCall, query_in

Events = Iterator[JsonObject]


class SearchMerger(ABC):
    new_accumulator: ClassVar[type[StreamAccumulator]]

    def __init__(self, request: ModelRequest, function: str, request_id: str) -> None:
        self._request = request
        self._function = function
        self._request_id = request_id
        self._rebuilder = self.new_accumulator()
        self._usage: JsonObject = {}
        self._past: list[SearchCall] = []
        self._is_round_over = False
        self.may_search = True
        self.round: JsonObject = {}  # the last whole reply
        self.lookups: dict[int, SearchCall] = {}  # that it asks for, by the place of their calls

    def response(self, body: bytes) -> bytes:
        self._end_round(jsontext.load_object(body))
        return jsontext.dumps(self._answer())

    def events(self, events: bytes) -> bytes:
        return b"".join(map(self._event, sse.split_events(events)))

    def end(self) -> bytes:
        return b""

    def resume(self) -> bytes:
        """Once each lookup has its finding. Gives the events that show them."""
        events = self._written(self._found())
        self._past += self.lookups.values()
        self._rebuilder, self.lookups, self._is_round_over = self.new_accumulator(), {}, False
        return events

    def _event(self, raw: bytes) -> bytes:
        if (data := next(sse.event_data(raw), None)) is None:
            return raw
        if data.startswith(b"[DONE]"):
            return self._done(raw)
        try:
            event = jsontext.load_object(data)
        except BadJson:
            return raw
        if self._is_round_over:
            return b""
        self._rebuilder.add(event)
        return self._written(self._passed(event))

    def _done(self, raw: bytes) -> bytes:
        return b"" if self.lookups else raw

    def _end_round(self, reply: JsonObject) -> None:
        self.round, self._is_round_over = reply, True
        self._usage = _summed(self._usage, as_object(reply.get("usage")))
        for place, arguments in self._searches().items() if self.may_search else ():
            number = len(self._past) + len(self.lookups) + 1
            self.lookups[place] = SearchCall(f"{self._request_id}_{number}", query_in(arguments))
        self._take_round()

    def _written(self, events: Iterable[JsonObject]) -> bytes:
        return b"".join(map(sse.json_event, events))

    @property
    def _search_count(self) -> int:
        return sum(lookup.finding.fault is None for lookup in self._past)

    @abstractmethod
    def failure(self, error: HttpError) -> bytes: ...

    @abstractmethod
    def _searches(self) -> Mapping[int, object]:
        """The arguments of the round's searches, by place. A round that was cut short has none."""

    @abstractmethod
    def _take_round(self) -> None:
        """Adds the round to the answer."""

    @abstractmethod
    def _answer(self) -> JsonObject: ...

    @abstractmethod
    def _passed(self, event: JsonObject) -> Events:
        """What the client gets for one of the provider's events."""

    @abstractmethod
    def _found(self) -> Events:
        """Adds the findings to the answer."""


def _summed(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {name: _summed(earlier.get(name), value) for name, value in later.items()}
    if {type(earlier), type(later)} <= {int, float} or type(earlier) is type(later) is list:
        return earlier + later
    return earlier if later is None else later


class PartsMerger(SearchMerger):
    parts_field: ClassVar[str]

    _first_unsent = 0  # among the answer's parts, once a round is over
    _streamed = 0  # how many parts of this round went out as they came
    _has_called = False  # in this round. Whatever follows waits too, so that the order is kept

    @cached_property
    def _parts(self) -> list[JsonObject]:
        """Of the answer, without those of a round that is under way."""
        return []

    def _place_of(self, index: int, part: JsonObject) -> int | None:
        """Where a part of this round stands in the answer, or None if its events must wait."""
        self._has_called |= self._is_call(part)
        if not self._has_called:
            self._streamed = max(self._streamed, index + 1)
        return len(self._parts) + index if index < self._streamed and not self._is_call(part) else None

    def _take_round(self) -> None:
        parts = as_objects(self.round.get(self.parts_field))
        first_call = next((place for place, part in enumerate(parts) if self._is_call(part)), len(parts))
        self._first_unsent = len(self._parts) + min(self._streamed, first_call)
        self._streamed, self._has_called = 0, False
        for place, part in enumerate(parts):
            if place in self.lookups:
                self._parts.append(self._announcement(self.lookups[place]))
            elif not (self._is_search(part) or (self.lookups and self._is_call(part))):
                self._parts.append(part)

    def _is_search(self, part: JsonObject) -> bool:
        return self._is_call(part) and part.get("name") == self._function and not part.get("namespace")

    @abstractmethod
    def _is_call(self, part: JsonObject) -> bool:
        """Of our function, or of a tool that the client runs."""

    @abstractmethod
    def _announcement(self, lookup: SearchCall) -> JsonObject:
        """The part that shows a search to the client."""
