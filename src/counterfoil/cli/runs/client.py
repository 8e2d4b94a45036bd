"""The HTTP client of the job commands. It follows no redirects, so the key is sent to one URL only."""

import asyncio
import os
import re
import shlex
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, NoReturn, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from counterfoil.cli.runs.options import DEFAULT_URL, INTERRUPTED, exit_with_error
from counterfoil.cli.terminal import say
from counterfoil.config.checks import is_http_url
from counterfoil.core.errors import ConfigError, CounterfoilError
from counterfoil.wire.jsontext import JsonObject

Result = TypeVar("Result")
Action = Callable[["ApiClient"], Awaitable[int | None]]

JOBS = "/sandbox/harbor/v2/jobs"  # its routes find a job of either kind
ALL_JOBS = "/sandbox/v1/jobs"
RETRY_SECONDS = 120
_LARGEST_PAGE = 200
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 3.0


class ServerUnavailable(CounterfoilError):
    """The server cannot be reached or cannot respond at the moment."""


class ApiClient:
    """A client for a Counterfoil server's job API that retries while the server restarts."""

    def __init__(self, session: aiohttp.ClientSession, url: str, is_typed: bool) -> None:
        self.url = url
        self._is_retrying = False
        self._session = session
        self._url_option = ["--url", url] if is_typed else []
        self._answered_at: float | None = None

    def command(self, *words: str) -> str:
        """Return a `counterfoil runs` command line that the user can run against this server."""
        return shlex.join(["counterfoil", "runs", *words, *self._url_option])

    async def get(self, path: str, **options: Any) -> JsonObject:
        return await self.with_retry(lambda: self.once("GET", path, **options))

    async def post(self, path: str, **options: Any) -> JsonObject:
        """Post with retries. The request must be safe to repeat."""
        return await self.with_retry(lambda: self.once("POST", path, **options))

    async def list_jobs(self, filters: JsonObject, limit: int) -> tuple[list[JsonObject], int]:
        """Return the newest jobs, and the total number that match."""
        size, total = min(limit, _LARGEST_PAGE), 0
        jobs: dict[str, JsonObject] = {}  # by id, since a new job can make one appear on two pages
        for number in range(1, -(-limit // size) + 1):
            page = await self.get(ALL_JOBS, params=filters | {"page": number, "page_size": size})
            jobs |= {job["job_id"]: job for job in page["items"]}
            if number * size >= (total := page["total"]):
                break
        return list(jobs.values())[:limit], total

    async def once(self, method: str, path: str, **options: Any) -> JsonObject:
        async with self.request(method, path, "application/json", **options) as response:
            if not (body := await _read_json(response)):
                raise self._wrong_server()
            return body

    async def with_retry(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """Retry while the server is unavailable. If it has never responded, fail at once: the URL may be wrong."""
        pause, lost_at = _FIRST_PAUSE, 0.0
        while True:
            try:
                return await attempt()
            except ServerUnavailable as error:
                if self._answered_at is None:
                    raise
                if self._answered_at > lost_at:
                    pause, lost_at = _FIRST_PAUSE, time.monotonic()
                if time.monotonic() > lost_at + RETRY_SECONDS:
                    raise
                if not self._is_retrying:
                    self._is_retrying = True
                    say(f"{error} Trying again for {RETRY_SECONDS} seconds.")
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    @asynccontextmanager
    async def request(
        self, method: str, path: str, content_type: str, **options: Any
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Send one request, and yield the response if it is a 2xx of that content type. Otherwise raise."""
        try:
            async with self._session.request(method, self.url + path, allow_redirects=False, **options) as response:
                if response.status // 100 != 2:
                    raise await self._error_from(response)
                if response.content_type != content_type:
                    raise self._wrong_server()
                self._answered_at, self._is_retrying = time.monotonic(), False
                yield response
        except (aiohttp.ClientError, TimeoutError) as error:
            advice = "" if self._answered_at else " Start `counterfoil serve`, or give its URL with --url."
            raise ServerUnavailable(f"No answer from {self.url}: {_reason(error)}.{advice}") from None

    async def _error_from(self, response: aiohttp.ClientResponse) -> CounterfoilError:
        if response.status // 100 == 3:
            return ConfigError(f"{self.url} redirects, and the key is not forwarded. Give the final URL with --url.")
        retryable = response.status in (502, 503, 504)
        match await _read_json(response):
            case {"error": {"message": str(message), "code": code}}:
                retryable = retryable and code != "harbor_not_installed"
            case _:
                message = f"{self.url} answered {response.status} {response.reason}."
        return ServerUnavailable(message) if retryable else CounterfoilError(message)

    def _wrong_server(self) -> ConfigError:
        return ConfigError(f"{self.url} does not answer as a Counterfoil server does. Check --url.")


def run_with_client(url: str | None, action: Action) -> NoReturn:
    """Run `action` against the server, and exit with the code that it returns."""
    try:
        sys.exit(asyncio.run(_run(url, action)))
    except CounterfoilError as error:
        exit_with_error(error)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


async def _run(typed_url: str | None, action: Action) -> int | None:
    url, headers = _base_url(typed_url), {"authorization": f"Bearer {_key()}"}
    # Not aiohttp's `trust_env`, which would also send a login from ~/.netrc.
    is_proxied = url.startswith("https:") and not proxy_bypass(urlsplit(url).netloc)
    proxy = getproxies().get("https") if is_proxied else None
    async with aiohttp.ClientSession(headers=headers, timeout=_TIMEOUT, proxy=proxy) as session:
        return await action(ApiClient(session, url, typed_url is not None))


def _base_url(typed: str | None) -> str:
    source, url = ("--url", typed) if typed is not None else _variable("COUNTERFOIL_URL", "COUNTERFOIL_BACKEND_URL")
    if not source:
        return DEFAULT_URL
    if not is_http_url(url) or re.search("[@?#]", url):
        raise ConfigError(f"{source}: must be a URL such as {DEFAULT_URL}, with no password or query")
    return url.rstrip("/").removesuffix("/v1/logs/batch").removesuffix("/v1")


def _key() -> str:
    source, key = _variable("COUNTERFOIL_API_KEY", "COUNTERFOIL_ADMIN_KEY")
    if not source:
        raise ConfigError("There is no key. Set COUNTERFOIL_API_KEY to one from `counterfoil keys create`.")
    if not re.fullmatch("[!-~]+", key):
        raise ConfigError(f"{source}: a key is printable ASCII without spaces")
    return key


def _variable(*names: str) -> tuple[str, str]:
    """Return the name and value of the first variable that is set, or two empty strings."""
    return next(((name, value) for name in names if (value := os.environ.get(name, "").strip())), ("", ""))


async def _read_json(response: aiohttp.ClientResponse) -> JsonObject | None:
    try:
        body = await response.json(content_type=None)
    except (ValueError, RecursionError):
        return None
    return body if isinstance(body, dict) else None


def _reason(error: Exception) -> str:
    """Describe a connection error. Never use its repr, which may contain the request's headers."""
    match error:
        case TimeoutError():
            return "it timed out"
        case aiohttp.ClientConnectorCertificateError():
            return f"its certificate is not trusted ({error.certificate_error})"
        case aiohttp.ClientConnectorError(os_error=ConnectionRefusedError()):
            return "the connection was refused"
        case aiohttp.ClientConnectorError():
            return error.strerror or "it cannot be reached"
        case aiohttp.ClientResponseError():
            return "the response is not HTTP, or a proxy refused the connection"
    return "the connection was lost"
