"""Merges the responses of a call's rounds into one.

A stream's text is passed on as it comes. Tool calls wait for the end of their round: only then is it known whether one
of them is a search. If so, the client's calls are dropped, and the model makes them again once it has the results.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import Any, ClassVar

from counterfoil.core.errors import HttpError
from counterfoil.wire import jsontext, sse
from counterfoil.wire.jsontext import BadJson, JsonObject, as_object, as_objects
from counterfoil.wire.request import ModelRequest
from counterfoil.wire.search.calls import SearchCall, parse_query
from counterfoil.wire.stream import StreamAccumulator

Events = Iterator[JsonObject]


class SearchMerger(ABC):
    """Reads each round's response, finds its searches, and writes what the client gets."""

    new_accumulator: ClassVar[type[StreamAccumulator]]

    def __init__(self, request: ModelRequest, function: str, request_id: str) -> None:
        self._request = request
        self._function = function
        self._request_id = request_id
        self._accumulator = self.new_accumulator()
        self._usage: JsonObject = {}
        self._past: list[SearchCall] = []
        self._is_round_over = False
        self.may_search = True
        self.round: JsonObject = {}  # the last whole response
        self.searches: dict[int, SearchCall] = {}  # those of that response, by position

    def response(self, body: bytes) -> bytes:
        """Read an unstreamed round, and return the merged response so far."""
        self._end_round(jsontext.load_object(body))
        return jsontext.dumps(self._answer())

    def events(self, events: bytes) -> bytes:
        """Read whole events of a streamed round, and return those for the client."""
        return b"".join(map(self._event, sse.split_events(events)))

    def end(self) -> bytes:
        return b""

    def resume(self) -> bytes:
        """Start the next round, once each search has its outcome. Return the events that show the outcomes."""
        events = self._encode(self._outcome_events())
        self._past += self.searches.values()
        self._accumulator, self.searches, self._is_round_over = self.new_accumulator(), {}, False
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
        self._accumulator.add(event)
        return self._encode(self._client_events(event))

    def _done(self, raw: bytes) -> bytes:
        return b"" if self.searches else raw

    def _end_round(self, response: JsonObject) -> None:
        self.round, self._is_round_over = response, True
        self._usage = _sum_usage(self._usage, as_object(response.get("usage")))
        for position, arguments in self._find_searches().items() if self.may_search else ():
            number = len(self._past) + len(self.searches) + 1
            self.searches[position] = SearchCall(f"{self._request_id}_{number}", parse_query(arguments))
        self._take_round()

    def _encode(self, events: Iterable[JsonObject]) -> bytes:
        return b"".join(map(sse.json_event, events))

    @property
    def _search_count(self) -> int:
        return sum(search.outcome.error is None for search in self._past)

    @abstractmethod
    def failure(self, error: HttpError) -> bytes:
        """Return the events that end the client's stream with an error."""

    @abstractmethod
    def _find_searches(self) -> Mapping[int, object]:
        """Return the arguments of the round's searches, by position. A round that was cut short has none."""

    @abstractmethod
    def _take_round(self) -> None:
        """Add the round to the merged response."""

    @abstractmethod
    def _answer(self) -> JsonObject: ...

    @abstractmethod
    def _client_events(self, event: JsonObject) -> Events:
        """Yield what the client gets for one of the provider's events."""

    @abstractmethod
    def _outcome_events(self) -> Events:
        """Add the outcomes of the searches to the merged response, and yield their events."""


def _sum_usage(earlier: Any, later: Any) -> Any:
    if isinstance(earlier, dict) and isinstance(later, dict):
        return earlier | {name: _sum_usage(earlier.get(name), value) for name, value in later.items()}
    if {type(earlier), type(later)} <= {int, float} or type(earlier) is type(later) is list:
        return earlier + later
    return earlier if later is None else later


class PartsMerger(SearchMerger):
    """A merger for Messages and Responses, whose responses are numbered lists of parts, some of them calls."""

    parts_field: ClassVar[str]

    _first_unsent = 0  # among the answer's parts, once a round is over
    _streamed = 0  # how many parts of this round went out as they came
    _has_called = False  # in this round. Whatever follows waits too, so that the order is kept

    @cached_property
    def _parts(self) -> list[JsonObject]:
        """The parts of the merged response, without those of a round in progress."""
        return []

    def _merged_index(self, index: int, part: JsonObject) -> int | None:
        """Return the index in the merged response of a part of this round, or None if its events must wait."""
        self._has_called |= self._is_call(part)
        if not self._has_called:
            self._streamed = max(self._streamed, index + 1)
        return len(self._parts) + index if index < self._streamed and not self._is_call(part) else None

    def _take_round(self) -> None:
        parts = as_objects(self.round.get(self.parts_field))
        first_call = next((position for position, part in enumerate(parts) if self._is_call(part)), len(parts))
        self._first_unsent = len(self._parts) + min(self._streamed, first_call)
        self._streamed, self._has_called = 0, False
        for position, part in enumerate(parts):
            if position in self.searches:
                self._parts.append(self._search_part(self.searches[position]))
            elif not (self._is_search(part) or (self.searches and self._is_call(part))):
                self._parts.append(part)

    def _is_search(self, part: JsonObject) -> bool:
        return self._is_call(part) and part.get("name") == self._function and not part.get("namespace")

    @abstractmethod
    def _is_call(self, part: JsonObject) -> bool:
        """Return whether a part calls the search function, or a tool that the client runs."""

    @abstractmethod
    def _search_part(self, search: SearchCall) -> JsonObject:
        """Return the part that shows a search to the client."""
