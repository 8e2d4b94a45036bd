"""Requests to a Counterfoil server. No redirect is followed, so the key goes to one address only."""

import asyncio
import os
import re
import shlex
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from counterfoil.cli.runs.options import DEFAULT_URL
from counterfoil.cli.terminal import say
from counterfoil.config.checks import is_http_url
from counterfoil.core.errors import ConfigError, CounterfoilError
from counterfoil.wire.jsontext import JsonObject

Result = TypeVar("Result")

JOBS = "/sandbox/harbor/v2/jobs"  # its routes find a job of either kind
ALL_JOBS = "/sandbox/v1/jobs"
PATIENCE_SECONDS = 120
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=10, sock_read=60)
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 3.0


class ServerUnavailable(CounterfoilError):
    """The server cannot answer for now."""


class ApiClient:
    def __init__(self, session: aiohttp.ClientSession, url: str, is_typed: bool) -> None:
        self.url = url
        self.is_away = False
        self._session = session
        self._url_option = ["--url", url] if is_typed else []
        self._answered_at: float | None = None

    def command(self, *words: str) -> str:
        """For the user to run against this server."""
        return shlex.join(["counterfoil", "runs", *words, *self._url_option])

    async def get(self, path: str, **options: Any) -> JsonObject:
        return await self.with_retry(lambda: self.once("GET", path, **options))

    async def post(self, path: str, **options: Any) -> JsonObject:
        """For what is safe to repeat."""
        return await self.with_retry(lambda: self.once("POST", path, **options))

    async def once(self, method: str, path: str, **options: Any) -> JsonObject:
        async with self.request(method, path, "application/json", **options) as reply:
            if not (answer := await _json_of(reply)):
                raise self._stranger()
            return answer

    async def with_retry(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """A server that has answered before may be restarting. One that never has is a mistake to report at once."""
        pause, lost_at = _FIRST_PAUSE, 0.0
        while True:
            try:
                return await attempt()
            except ServerUnavailable as error:
                if self._answered_at is None:
                    raise
                if self._answered_at > lost_at:
                    pause, lost_at = _FIRST_PAUSE, time.monotonic()
                if time.monotonic() > lost_at + PATIENCE_SECONDS:
                    raise
                if not self.is_away:
                    self.is_away = True
                    say(f"{error} Trying again for {PATIENCE_SECONDS} seconds.")
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    @asynccontextmanager
    async def request(self, method: str, path: str, kind: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        """Gives a 2xx reply of that content type."""
        try:
            async with self._session.request(method, self.url + path, allow_redirects=False, **options) as reply:
                if reply.status // 100 != 2:
                    raise await self._refusal(reply)
                if reply.content_type != kind:
                    raise self._stranger()
                self._answered_at, self.is_away = time.monotonic(), False
                yield reply
        except (aiohttp.ClientError, TimeoutError) as error:
            advice = "" if self._answered_at else " Start `counterfoil serve`, or give its address with --url."
            raise ServerUnavailable(f"No answer from {self.url}: {_reason(error)}.{advice}") from None

    async def _refusal(self, reply: aiohttp.ClientResponse) -> CounterfoilError:
        if reply.status // 100 == 3:
            return ConfigError(f"{self.url} redirects, and the key is not sent on. Give the final address with --url.")
        retryable = reply.status in (502, 503, 504)
        match await _json_of(reply):
            case {"error": {"message": str(message), "code": code}}:
                return (
                    ServerUnavailable(message)
                    if retryable and code != "harbor_not_installed"
                    else CounterfoilError(message)
                )
        return (ServerUnavailable if retryable else CounterfoilError)(
            f"{self.url} answered {reply.status} {reply.reason}."
        )

    def _stranger(self) -> ConfigError:
        return ConfigError(f"{self.url} does not answer as a Counterfoil server does. Check --url.")


@asynccontextmanager
async def connected(typed_url: str | None) -> AsyncIterator[ApiClient]:
    url, headers = _base_url(typed_url), {"authorization": f"Bearer {_key()}"}
    # Not aiohttp's `trust_env`, which would also send a login from ~/.netrc.
    is_proxied = url.startswith("https:") and not proxy_bypass(urlsplit(url).netloc)
    proxy = getproxies().get("https") if is_proxied else None
    async with aiohttp.ClientSession(headers=headers, timeout=_TIMEOUT, proxy=proxy) as session:
        yield ApiClient(session, url, typed_url is not None)


def _base_url(typed: str | None) -> str:
    source, url = ("--url", typed) if typed is not None else _variable("COUNTERFOIL_URL", "COUNTERFOIL_BACKEND_URL")
    if not source:
        return DEFAULT_URL
    if not is_http_url(url) or re.search("[@?#]", url):
        raise ConfigError(f"{source}: must be an address such as {DEFAULT_URL}, with no password or query")
    return url.rstrip("/").removesuffix("/v1/logs/batch").removesuffix("/v1")


def _key() -> str:
    source, key = _variable("COUNTERFOIL_API_KEY", "COUNTERFOIL_ADMIN_KEY")
    if not source:
        raise ConfigError("There is no key. Set COUNTERFOIL_API_KEY to one from `counterfoil keys create`.")
    if not re.fullmatch("[!-~]+", key):
        raise ConfigError(f"{source}: a key is printable ASCII without spaces")
    return key


def _variable(*names: str) -> tuple[str, str]:
    """The name and the value of the first that is set."""
    return next(((name, value) for name in names if (value := os.environ.get(name, "").strip())), ("", ""))


async def _json_of(reply: aiohttp.ClientResponse) -> JsonObject | None:
    try:
        answer = await reply.json(content_type=None)
    except (ValueError, RecursionError):
        return None
    return answer if isinstance(answer, dict) else None


def _reason(error: Exception) -> str:
    """Never the repr of aiohttp's errors, which may hold the request's headers."""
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
            return "the reply is not HTTP, or a proxy refused the connection"
    return "the connection was lost"
