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
_MAX_RECORDED_REFUSALS = 10  # a model that is stuck can ask for thousands in one round
_SEARCH_ERRORS: MappingProxyType[str, SearchError] = MappingProxyType(
    {
        "invalid_query": "invalid_tool_input",
        "query_too_long": "query_too_long",
        "max_uses_exceeded": "max_uses_exceeded",
        "search_rate_limited": "too_many_requests",
    }
)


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


@dataclass
class WebSearchLoop:
    """Runs the searches of one call. Failed ones count too, and past the limit a last round offers no search tool."""

    request: ModelRequest
    options: SearchOptions
    requests: SearchRequests
    merger: SearchMerger
    settings: WebSearch
    backends: Backends
    open_record: Callable[[int, int], SearchRecorder]
    edit: str = _EDIT
    _uses: int = 0

    @property
    def wants_more(self) -> bool:
        return bool(self.merger.searches)

    def response(self, body: bytes) -> bytes:
        return self.merger.response(body)

    def events(self, events: bytes) -> bytes:
        return self.merger.events(events)

    def end(self) -> bytes:
        return self.merger.end()

    def failure(self, error: HttpError) -> bytes:
        return self.merger.failure(error)

    async def run_tools(self) -> bytes:
        merger = self.merger
        searches = [self._search(search, use) for use, search in enumerate(merger.searches.values(), self._uses + 1)]
        self._uses += len(searches)
        # Waiting for all of them, whatever happens to one, leaves no record open.
        for raised in await asyncio.gather(*searches, return_exceptions=True):
            if raised is not None:
                raise raised
        merger.may_search = self._uses <= self._max_uses
        self.request = self.requests.next(merger.round, merger.searches, may_search=merger.may_search)
        return merger.resume()

    @property
    def _max_uses(self) -> int:
        ceiling = self.settings.max_uses
        return ceiling if self.options.max_uses is None else min(self.options.max_uses, ceiling)

    async def _search(self, search: SearchCall, use: int) -> None:
        record = self.open_record(use, self._max_uses) if use <= self._max_uses + _MAX_RECORDED_REFUSALS else None
        results: Sequence[Result] = ()
        error: HttpError | None = HttpError(499, "call_ended", "The call ended before its search did.")
        try:
            self._check(search.query, use)
            results, error = await self.backends.search(self.settings, search.query, self.options.domains), None
            search.outcome = SearchOutcome(results)
        except HttpError as failure:
            search.outcome, error = SearchOutcome(error=_SEARCH_ERRORS.get(failure.code, "unavailable")), failure
        finally:
            if record is not None:
                record.end(search.query, results, error)

    def _check(self, query: str, use: int) -> None:
        if use > self._max_uses:
            raise HttpError(429, "max_uses_exceeded", f"The call has used its limit of searches, {self._max_uses}.")
        if not query:
            raise HttpError(400, "invalid_query", "The model gave no query.")
        if len(query) > MAX_QUERY:
            raise HttpError(400, "query_too_long", f"The model's query is over {MAX_QUERY} characters.")


@dataclass
class HistoryRewriter:
    """Rewrites the past searches of a request that offers no search tool. The response is unchanged."""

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
    """Decides whether the gateway searches for a call. The call keeps the settings that it began with."""

    settings: Callable[[], WebSearch]
    backends: Backends
    recorder: Recorder

    def __call__(self, call: Call, client_request: ModelRequest, target: Target, record: OpenRecord) -> ToolLoop | None:
        settings, protocol = self.settings(), call.endpoint.protocol
        if not settings.enabled or protocol.search is None:
            return None
        is_translated = protocol.name not in target.provider.protocols
        new_requests, new_merger = protocol.search
        if (target.provider.searches_itself and not is_translated) or not new_requests.may_apply(client_request):
            return None
        try:
            requests = new_requests(client_request)
            request = requests.first()
        except RecursionError:
            raise nested_too_deeply() from None
        if request is None or requests.options is None:
            return HistoryRewriter(request) if request else None
        merger = new_merger(client_request, requests.function, call.info.request_id)
        open_record = partial(SearchRecorder, self.recorder, call, record, settings.provider)
        return WebSearchLoop(request, requests.options, requests, merger, settings, self.backends, open_record)
