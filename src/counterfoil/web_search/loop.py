"""Web search that the gateway runs for a model: its backends, the rounds of one call, and their records."""

import asyncio
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from itertools import islice
from types import MappingProxyType
from typing import Any

from counterfoil.config import Config, Target
from counterfoil.config.runtime import WebSearch, search_keys
from counterfoil.core.clock import now_us
from counterfoil.core.errors import ConfigError, HttpError
from counterfoil.gateway.recorder import OpenRecord, Recorder
from counterfoil.gateway.types import Call, ToolLoop
from counterfoil.records.record import Bodies
from counterfoil.upstream.proxies import proxy_for
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, JsonObject, as_objects, as_text
from counterfoil.wire.request import ModelRequest, nested_too_deeply
from counterfoil.wire.search.calls import (
    MAX_QUERY,
    Domains,
    Result,
    SearchCall,
    SearchError,
    SearchOptions,
    SearchOutcome,
)
from counterfoil.wire.search.merger import SearchMerger
from counterfoil.wire.search.requests import SearchRequests

MAX_RESPONSE_BYTES = 4 << 20
MAX_SNIPPET = 2000  # characters. Ollama sends whole pages
_MAX_TITLE = 300
_MAX_URL = 2000
_MAX_ENTRIES = 200  # later ones are ignored
_MAX_SITES_IN_A_QUERY = 5
_OLLAMA = "https://ollama.com"
_OLLAMA_MAX_RESULTS = 10
_EDIT = "web_search_intercepted"
_MAX_RECORDED_REFUSALS = 10  # a model that is stuck can ask for thousands in one round
# SearXNG takes such a word as a choice of engine, language or timeout, unless it is quoted.
_SEARXNG_COMMAND = re.compile(r"(?<!\S)[!:<]\S*")
_SEARCH_ERRORS: MappingProxyType[str, SearchError] = MappingProxyType(
    {
        "invalid_query": "invalid_tool_input",
        "query_too_long": "query_too_long",
        "max_uses_exceeded": "max_uses_exceeded",
        "search_rate_limited": "too_many_requests",
    }
)


class Backends:
    """The HTTP client for the search backends."""

    def __init__(self, config: Callable[[], Config], env: Mapping[str, str]) -> None:
        self._config = config
        self._env = env
        self._keys = search_keys(env)

    async def search(self, settings: WebSearch, query: str, domains: Domains) -> list[Result]:
        """Return the results, or raise an `HttpError` that quotes neither the query nor the backend's response."""
        await asyncio.to_thread(import_module, "aiohttp")  # it is slow to load, and many servers never search
        import aiohttp

        try:
            async with asyncio.timeout(settings.timeout_seconds):
                response = jsontext.load_object(await self._post(settings, *_request(settings, query, domains)))
        except TimeoutError:
            message = f"The search backend did not answer within {settings.timeout_seconds:g} s."
            raise HttpError(504, "search_timeout", message) from None
        except BadJson:
            raise _failed("did not send a JSON object. Check `web_search.url`") from None
        except (aiohttp.ClientError, ValueError):
            raise _failed("could not be reached, or closed the connection early") from None
        except ConfigError as error:
            raise _failed(f"could not be reached: {error}") from None
        if not isinstance(response.get("results", ""), list | None):
            raise _failed("sent no list of results. Check `web_search.url`")
        if not response["results"] and response.get("unresponsive_engines"):
            raise _failed("found nothing, and some of its engines did not answer")
        return list(islice(_results(response, domains), settings.max_results))

    async def _post(self, settings: WebSearch, url: str, body: JsonObject) -> bytes:
        import aiohttp

        # A URL set through the API gets no key: whoever can set it could otherwise read the key there.
        is_trusted = settings.url in ("", self._config().pinned.get("web_search", {}).get("url"))
        key = self._keys[settings.provider] if is_trusted else None
        headers = {"accept": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {})
        async with aiohttp.request(
            "POST", url, headers=headers, proxy=proxy_for(url, self._env), allow_redirects=False, **body
        ) as response:
            if response.status != 200:
                raise _status_error(response.status, settings, is_trusted=is_trusted)
            content = bytearray()
            async for chunk in response.content.iter_chunked(64 << 10):
                content += chunk
                if len(content) > MAX_RESPONSE_BYTES:
                    raise _failed(f"sent over {MAX_RESPONSE_BYTES >> 20} MiB")
            return bytes(content)


def _request(settings: WebSearch, query: str, domains: Domains) -> tuple[str, dict[str, Any]]:
    base = settings.url.rstrip("/")
    if settings.provider == "ollama":
        limit = _OLLAMA_MAX_RESULTS if any(domains) else min(settings.max_results, _OLLAMA_MAX_RESULTS)
        url = (base or _OLLAMA).removesuffix("/api/web_search") + "/api/web_search"
        return url, {"json": {"query": query, "max_results": limit}}
    if not base:
        raise _failed("has no URL. Set `web_search.url`")
    if 0 < len(domains.allowed) <= _MAX_SITES_IN_A_QUERY:
        # Only a hint, which some engines take. Without it, few results would pass the filter.
        query += " " + " OR ".join(f"site:{site.host}" for site in domains.allowed)
    return base.removesuffix("/search") + "/search", {
        "data": {"q": _SEARXNG_COMMAND.sub(r'"\g<0>"', query), "format": "json"}
    }


def _results(response: JsonObject, domains: Domains) -> Iterator[Result]:
    seen = set()
    for entry in as_objects(response["results"])[:_MAX_ENTRIES]:
        url = as_text(entry.get("url")).strip()
        if len(url) <= _MAX_URL and url.isprintable() and url not in seen and domains.allows(url):
            seen.add(url)
            title, snippet = _line(entry.get("title"), _MAX_TITLE), _line(entry.get("content"), MAX_SNIPPET)
            yield Result(title or url, url, snippet, _line(entry.get("publishedDate"), 40) or None)


def _line(value: object, limit: int) -> str:
    return " ".join(as_text(value)[: 4 * limit].split())[:limit].encode(errors="replace").decode()


def _status_error(status: int, settings: WebSearch, *, is_trusted: bool) -> HttpError:
    if status == 429:
        return HttpError(429, "search_rate_limited", "The search backend answered with status 429.")
    advice = ""
    if status == 403 and settings.provider == "searxng":
        advice = ". SearXNG does so unless `search.formats` in its settings.yml lists json"
    elif status in (401, 403):
        advice = ". Check its key" if is_trusted else ". Its key is sent only to a URL that the config file sets"
    return _failed(f"answered with status {status}{advice}")


def _failed(problem: str) -> HttpError:
    return HttpError(502, "search_failed", f"The search backend {problem}.")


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
        is_translated = protocol.name not in target.protocols_for(client_request.model)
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
