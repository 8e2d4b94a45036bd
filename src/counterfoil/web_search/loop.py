"""Turns a search into its record, through the gate and into the sink.

The searches of one call, from round to round.

Decides which calls the gateway searches for.
"""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType

from msgspec.structs import replace

from counterfoil.config import Target
from counterfoil.config.web_search import WebSearch
from counterfoil.core.clock import now_us
from counterfoil.core.errors import HttpError
from counterfoil.gateway.call import Call
from counterfoil.gateway.ports import SearchLoop, Sink
from counterfoil.gateway.recorder import ROOM_WITHOUT_BODIES, record_of
from counterfoil.records.privacy import LivePrivacyFilter, PrivacyFilter
from counterfoil.records.record import Bodies, failed_outcome
from counterfoil.web_search.backends import Backends
from counterfoil.wire import jsontext
from counterfoil.wire.request import ModelRequest, nested_too_deeply
from counterfoil.wire.search.calls import MAX_QUERY, Fault, Result, SearchCall, SearchOutcome
from counterfoil.wire.search.merger import SearchMerger
from counterfoil.wire.search.options import SearchOptions
from counterfoil.wire.search.requests import SearchRequests

_ROOM_FOR_RESULTS = 1 << 20


class SearchRecorder:
    """Writes the record that stands if the process dies. No backend may be asked before this."""

    def __init__(
        self, privacy: LivePrivacyFilter, sink: Sink, call: Call, backend: str, use: int, max_uses: int
    ) -> None:
        self._live_privacy = privacy
        self._sink = sink
        self._call = call
        self._started = time.monotonic()
        self._opening = replace(
            record_of(call.info, call.caller, self._privacy),
            request_id=f"{call.info.request_id}:search-{use}",
            parent_request_id=call.info.request_id,
            timestamp_us=now_us(),
            log_type="web_search",
            endpoint="/tools/web_search",
            request_headers={},
            metadata={
                "web_search_status": "error",
                "web_search_result_count": 0,
                "web_search_provider": backend,
                "web_search_max_uses": max_uses,
                "web_search_current_use": use,
            },
        )
        sink.begin(self._opening, ROOM_WITHOUT_BODIES + (_ROOM_FOR_RESULTS if self._opening.bodies else 0))

    def end(self, query: str, results: Sequence[Result], error: HttpError | None) -> None:
        record = replace(self._opening, status_code=200, outcome="success", error_message=None)
        record.metadata = record.metadata | {
            "web_search_status": _status(error),
            "web_search_result_count": len(results),
        }
        if error is not None:
            record.status_code, record.error_message = error.status, self._privacy.text(error.message)
            record.outcome = failed_outcome(error.status)
            record.metadata["error_code"] = error.code
        record.response_time_ms = round((time.monotonic() - self._started) * 1000, 2)
        record.bodies = self._bodies(query, results)
        self._sink.end(record)

    @property
    def _privacy(self) -> PrivacyFilter:
        return self._live_privacy.current.with_secrets(*self._call.secrets)

    def _bodies(self, query: str, results: Sequence[Result]) -> Bodies | None:
        """Kept if those of its call are, so that sampling keeps all of a call or none of it."""
        privacy, capture = self._privacy, self._call.capture
        if capture is None or self._opening.bodies is None or not privacy.settings.log_input_output:
            return None
        if not capture.is_sampled:
            return Bodies(sampled_out=True)
        return Bodies(privacy.body(jsontext.dumps(query)), privacy.body(jsontext.dumps(results)))


def _status(error: HttpError | None) -> str:
    if error is None:
        return "success"
    return {"search_rate_limited": "rate_limited", "max_uses_exceeded": "max_uses_exceeded"}.get(error.code, "error")


_REFUSALS_ON_RECORD = 10  # a model that is stuck can ask for thousands in one round
_FAULTS: MappingProxyType[str, Fault] = MappingProxyType(
    {
        "invalid_query": "invalid_tool_input",
        "query_too_long": "query_too_long",
        "max_uses_exceeded": "max_uses_exceeded",
        "search_rate_limited": "too_many_requests",
    }
)


@dataclass
class WebSearchLoop:
    """Every search counts as a use, however it ends. After one too many, a last round has no search to call."""

    request: ModelRequest
    wish: SearchOptions
    dialogue: SearchRequests
    splice: SearchMerger
    settings: WebSearch
    backends: Backends
    open_row: Callable[[int, int], SearchRecorder]
    _uses: int = 0

    @property
    def wants_more(self) -> bool:
        return bool(self.splice.lookups)

    def reply(self, body: bytes) -> bytes:
        return self.splice.response(body)

    def events(self, events: bytes) -> bytes:
        return self.splice.events(events)

    def end(self) -> bytes:
        return self.splice.end()

    def failure(self, error: HttpError) -> bytes:
        return self.splice.failure(error)

    async def search(self) -> bytes:
        splice = self.splice
        searches = [self._look_up(lookup, use) for use, lookup in enumerate(splice.lookups.values(), self._uses + 1)]
        self._uses += len(searches)
        # Waiting for all of them, whatever happens to one, leaves no row open.
        for raised in await asyncio.gather(*searches, return_exceptions=True):
            if raised is not None:
                raise raised
        splice.may_search = self._uses <= self._max_uses
        self.request = self.dialogue.next(splice.round, splice.lookups, may_search=splice.may_search)
        return splice.resume()

    @property
    def _max_uses(self) -> int:
        ceiling = self.settings.max_uses
        return ceiling if self.wish.max_uses is None else min(self.wish.max_uses, ceiling)

    async def _look_up(self, lookup: SearchCall, use: int) -> None:
        row = self.open_row(use, self._max_uses) if use <= self._max_uses + _REFUSALS_ON_RECORD else None
        results: Sequence[Result] = ()
        error: HttpError | None = HttpError(499, "call_ended", "The call ended before its search did.")
        try:
            self._check(lookup.query, use)
            results, error = await self.backends.search(self.settings, lookup.query, self.wish.domains), None
            lookup.finding = SearchOutcome(results)
        except HttpError as failure:
            lookup.finding, error = SearchOutcome(fault=_FAULTS.get(failure.code, "unavailable")), failure
        finally:
            if row is not None:
                row.end(lookup.query, results, error)

    def _check(self, query: str, use: int) -> None:
        if use > self._max_uses:
            raise HttpError(429, "max_uses_exceeded", f"The call has used its limit of searches, {self._max_uses}.")
        if not query:
            raise HttpError(400, "invalid_query", "The model gave no query.")
        if len(query) > MAX_QUERY:
            raise HttpError(400, "query_too_long", f"The model's query is over {MAX_QUERY} characters.")


@dataclass
class HistoryRewriter:
    """For a request that offers no search, but has searches in its history. Its reply passes as it is."""

    request: ModelRequest
    wants_more = False

    def reply(self, body: bytes) -> bytes:
        return body

    def events(self, events: bytes) -> bytes:
        return events

    def end(self) -> bytes:
        return b""

    def failure(self, error: HttpError) -> bytes:
        return b""

    async def search(self) -> bytes:
        return b""


@dataclass(frozen=True)
class Interceptor:
    settings: Callable[[], WebSearch]
    backends: Backends
    privacy: LivePrivacyFilter
    sink: Sink

    def __call__(self, call: Call, target: Target) -> SearchLoop | None:
        """A call keeps the settings that it began with."""
        settings, asked, protocol = self.settings(), call.asked, call.endpoint.protocol
        if not settings.enabled or asked is None or protocol.search is None:
            return None
        is_translated = protocol.name not in target.provider.protocols
        new_dialogue, new_splice = protocol.search
        if (target.provider.searches_itself and not is_translated) or not new_dialogue.may_concern(asked):
            return None
        try:
            dialogue = new_dialogue(asked)
            request = dialogue.first()
        except RecursionError:
            raise nested_too_deeply() from None
        if request is None or dialogue.wish is None:
            return HistoryRewriter(request) if request else None
        splice = new_splice(asked, dialogue.function, call.info.request_id)
        open_row = partial(SearchRecorder, self.privacy, self.sink, call, settings.provider)
        return WebSearchLoop(request, dialogue.wish, dialogue, splice, settings, self.backends, open_row)
