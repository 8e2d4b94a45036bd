"""Sends search queries to SearXNG or to Ollama's search API."""

import asyncio
from collections.abc import Callable, Iterator, Mapping
from itertools import islice
from typing import Any

import aiohttp

from counterfoil.config import Config
from counterfoil.config.runtime import WebSearch, search_keys
from counterfoil.core.errors import ConfigError, HttpError
from counterfoil.upstream.aiohttp_client import proxy_for
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, JsonObject, as_objects, as_text
from counterfoil.wire.search.calls import Domains, Result

MAX_RESPONSE_BYTES = 4 << 20
MAX_SNIPPET = 2000  # characters. Ollama sends whole pages
_MAX_TITLE = 300
_MAX_URL = 2000
_MAX_ENTRIES = 200  # later ones are ignored
_MAX_SITES_IN_A_QUERY = 5
_OLLAMA = "https://ollama.com"
_OLLAMA_MAX_RESULTS = 10


class Backends:
    """The HTTP client for the search backends."""

    def __init__(self, config: Callable[[], Config], env: Mapping[str, str]) -> None:
        self._config = config
        self._env = env
        self._keys = search_keys(env)

    async def search(self, settings: WebSearch, query: str, domains: Domains) -> list[Result]:
        """Return the results, or raise an `HttpError` that quotes neither the query nor the backend's response."""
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
    return base.removesuffix("/search") + "/search", {"data": {"q": query, "format": "json"}}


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
