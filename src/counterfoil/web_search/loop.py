"""Web search that the gateway runs for a model: which calls get it, the rounds of one call, and their records."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from types import MappingProxyType

from counterfoil.config import Target
from counterfoil.config.runtime import WebSearch
from counterfoil.core.clock import now_us
from counterfoil.core.errors import HttpError
from counterfoil.gateway.recorder import OpenRecord, Recorder
from counterfoil.gateway.types import Call, ToolLoop
from counterfoil.records.record import Bodies
from counterfoil.web_search.backends import Backends
from counterfoil.wire import jsontext
from counterfoil.wire.request import ModelRequest, nested_too_deeply
from counterfoil.wire.search.calls import MAX_QUERY, Result, SearchCall, SearchError, SearchOptions, SearchOutcome
from counterfoil.wire.search.merger import SearchMerger
from counterfoil.wire.search.requests import SearchRequests

_EDIT = "web_search_intercepted"


class SearchRecorder:
    """The record of one search. Creating it writes the provisional record, which must precede any backend request."""

    def __init__(
        self, recorder: Recorder, call: Call, parent: OpenRecord, backend: str, use: int, max_uses: int
    ) -> None:
        self._record = record = recorder.open(
            call.info,
            call.caller,
            parent.secrets,
            request_id=f"{call.info.request_id}:search-{use}",
            parent_request_id=call.info.request_id,
            timestamp_us=now_us(),
            log_type="web_search",
            endpoint="/tools/web_search",
            request_headers={},
        )
        record.capture = self._capture = parent.capture  # so that sampling keeps all of a call or none of it
        record.metadata = {
            "web_search_status": "error",
            "web_search_result_count": 0,
            "web_search_provider": backend,
            "web_search_max_uses": max_uses,
            "web_search_current_use": use,
        }
        record.begin(0)

    def end(self, query: str, results: Sequence[Result], error: HttpError | None) -> None:
        self._record.metadata |= {"web_search_status": _status(error), "web_search_result_count": len(results)}
        self._record.finish(error, bodies=self._bodies(query, results))

    def _bodies(self, query: str, results: Sequence[Result]) -> Bodies | None:
        if self._capture is None:
            return None
        if not self._capture.is_sampled:
            return Bodies(sampled_out=True)
        privacy = self._record.privacy
        return Bodies(privacy.body(jsontext.dumps(query)), privacy.body(jsontext.dumps(results)))


def _status(error: HttpError | None) -> str:
    if error is None:
        return "success"
    return {"search_rate_limited": "rate_limited", "max_uses_exceeded": "max_uses_exceeded"}.get(error.code, "error")


_REFUSALS_ON_RECORD = 10  # a model that is stuck can ask for thousands in one round
_FAULTS: MappingProxyType[str, SearchError] = MappingProxyType(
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
    edit: str = _EDIT
    _uses: int = 0

    @property
    def wants_more(self) -> bool:
        return bool(self.splice.searches)

    def response(self, body: bytes) -> bytes:
        return self.splice.response(body)

    def events(self, events: bytes) -> bytes:
        return self.splice.events(events)

    def end(self) -> bytes:
        return self.splice.end()

    def failure(self, error: HttpError) -> bytes:
        return self.splice.failure(error)

    async def run_tools(self) -> bytes:
        splice = self.splice
        searches = [self._look_up(lookup, use) for use, lookup in enumerate(splice.searches.values(), self._uses + 1)]
        self._uses += len(searches)
        # Waiting for all of them, whatever happens to one, leaves no row open.
        for raised in await asyncio.gather(*searches, return_exceptions=True):
            if raised is not None:
                raise raised
        splice.may_search = self._uses <= self._max_uses
        self.request = self.dialogue.next(splice.round, splice.searches, may_search=splice.may_search)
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
            lookup.outcome = SearchOutcome(results)
        except HttpError as failure:
            lookup.outcome, error = SearchOutcome(error=_FAULTS.get(failure.code, "unavailable")), failure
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
    edit: str = _EDIT
    wants_more = False

    def response(self, body: bytes) -> bytes:
        return body

    def events(self, events: bytes) -> bytes:
        return events

    def end(self) -> bytes:
        return b""

    def failure(self, error: HttpError) -> bytes:
        return b""

    async def run_tools(self) -> bytes:
        return b""


@dataclass(frozen=True)
class Interceptor:
    settings: Callable[[], WebSearch]
    backends: Backends
    recorder: Recorder

    def __call__(self, call: Call, asked: ModelRequest, target: Target, record: OpenRecord) -> ToolLoop | None:
        """A call keeps the settings that it began with."""
        settings, protocol = self.settings(), call.endpoint.protocol
        if not settings.enabled or protocol.search is None:
            return None
        is_translated = protocol.name not in target.provider.protocols
        new_dialogue, new_splice = protocol.search
        if (target.provider.searches_itself and not is_translated) or not new_dialogue.may_apply(asked):
            return None
        try:
            dialogue = new_dialogue(asked)
            request = dialogue.first()
        except RecursionError:
            raise nested_too_deeply() from None
        if request is None or dialogue.options is None:
            return HistoryRewriter(request) if request else None
        splice = new_splice(asked, dialogue.function, call.info.request_id)
        open_row = partial(SearchRecorder, self.recorder, call, record, settings.provider)
        return WebSearchLoop(request, dialogue.options, dialogue, splice, settings, self.backends, open_row)
