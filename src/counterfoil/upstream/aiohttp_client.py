"""Reaches providers over HTTP."""

import asyncio
import ssl
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any
from urllib.parse import quote
from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]
from weakref import WeakKeyDictionary

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from counterfoil.config import Config, Provider
from counterfoil.core.errors import ConfigError, HttpError
from counterfoil.upstream.auth import CommandAuth, add_key
from counterfoil.upstream.base import ProviderRequest

_IDLE_CONNECTION_SECONDS = 30
_STALE_SECONDS = 1  # a connection that closes later than this was alive, and its call may be billed
_MAX_HEADER_LINE = 64 << 10


class HttpUpstream:
    def __init__(
        self, config: Config, env: Mapping[str, str], hide: Callable[[str, str], None] = lambda provider, key: None
    ) -> None:
        """`hide` is told each key that a command gives, before it is used."""
        check_proxies(config, env)
        self._env = env
        self._hide = hide
        self._proxy_for = lru_cache(1024)(partial(proxy_for, env=env))
        self._url_of = lru_cache(64)(_url_of)
        self._keys: WeakKeyDictionary[Provider, CommandAuth] = WeakKeyDictionary()
        self._connector = _Connector()
        self._session = aiohttp.ClientSession(
            connector=self._connector,
            timeout=aiohttp.ClientTimeout(connect=config.timeouts.connect_seconds),
            cookie_jar=aiohttp.DummyCookieJar(),
            max_line_size=_MAX_HEADER_LINE,
            max_field_size=_MAX_HEADER_LINE,
        )

    async def close(self) -> None:
        commands = [key.running for key in self._keys.values() if key.running]
        for command in commands:
            command.cancel()
        await asyncio.gather(*commands, return_exceptions=True)
        await self._session.close()

    def key_trouble(self, provider: Provider) -> str | None:
        return self._keys[provider].trouble if provider in self._keys else None

    def send(self, outbound: ProviderRequest) -> Coroutine[None, None, "HttpResponse"]:
        return self._send_with_fetched_key(outbound) if outbound.provider.key_command else self._send(outbound)

    async def _send_with_fetched_key(self, outbound: ProviderRequest) -> "HttpResponse":
        provider = outbound.provider
        assert provider.key_command is not None
        if (source := self._keys.get(provider)) is None:
            hide = partial(self._hide, provider.name)
            source = self._keys[provider] = CommandAuth(provider.name, provider.key_command, self._env, hide)
        reply = await self._send(_signed(outbound, key := await source.get()))
        if reply.status != 401:
            return reply
        outbound.left = False  # should the call end while it waits, nothing was billed
        with ExitStack() as unless_it_stands:
            unless_it_stands.callback(reply.close)
            if (newer := await source.replacement_for(key)) is None:
                unless_it_stands.pop_all()
                return reply
        reply = await self._send(_signed(outbound, newer))
        if reply.status == 401:
            source.pause()
        return reply

    async def _send(self, outbound: ProviderRequest) -> "HttpResponse":
        provider = outbound.provider
        base_url = (outbound.protocol.name == "messages" and provider.messages_url) or provider.base_url
        url = self._url_of(base_url, outbound.path)
        for may_retry in (True, False):
            self._connector.dial.set(dial := _ConnectState(outbound, time.monotonic()))
            try:
                response = await self._session.request(
                    outbound.method,
                    url,
                    data=outbound.body or None,
                    headers=outbound.headers,
                    skip_auto_headers=None if "content-type" in outbound.headers else ("content-type",),
                    proxy=self._proxy_for(base_url),
                    allow_redirects=False,
                )
                break
            except (aiohttp.ClientError, TimeoutError) as error:
                # A provider may close an idle connection just as we use it again.
                stale = not dial.fresh and isinstance(error, aiohttp.ClientConnectionError)
                if not (stale and may_retry and time.monotonic() - dial.began < _STALE_SECONDS):
                    raise _failure(provider, error) from None
                outbound.left = False
                self._connector.forget_idle()
        return HttpResponse(provider, response)


class HttpResponse:
    __slots__ = ("_provider", "_response", "headers", "status")

    def __init__(self, provider: Provider, response: aiohttp.ClientResponse) -> None:
        self._provider = provider
        self._response = response
        self.status = response.status
        self.headers: Sequence[tuple[bytes, bytes]] = response.raw_headers

    async def read(self) -> bytes:
        content = self._response.content
        try:
            return await content.readany()
        except aiohttp.ClientError:
            # aiohttp reports a break ahead of the bytes that came before it, and those may hold the usage.
            if rest := content._read_nowait(-1):
                return rest
            message = f"The reply of provider `{self._provider.name}` broke off."
            raise HttpError(502, "provider_broke_off", message) from None

    def close(self) -> None:
        self._response.release()


@dataclass(slots=True)
class _ConnectState:
    outbound: ProviderRequest
    began: float
    fresh: bool = False


class _Connector(aiohttp.TCPConnector):
    """Tells each request whether it got a connection, and whether that was a new one."""

    def __init__(self) -> None:
        super().__init__(limit=0, keepalive_timeout=_IDLE_CONNECTION_SECONDS)
        self.dial: ContextVar[_ConnectState] = ContextVar("dial")

    async def connect(self, *args: Any, **options: Any) -> Connection:
        connection = await super().connect(*args, **options)
        self.dial.get().outbound.left = True
        return connection

    async def _create_connection(self, *args: Any, **options: Any) -> Any:
        self.dial.get().fresh = True
        return await super()._create_connection(*args, **options)

    def forget_idle(self) -> None:
        """Where one idle connection has gone stale, the others mostly have too."""
        for idle in self._conns.values():
            for connection, _ in idle:
                connection.close()


def _url_of(base_url: str, path: str) -> URL:
    return URL(base_url + quote(path, safe="%/?&=:+,;@[]!$'()*"), encoded=True)


def _signed(outbound: ProviderRequest, key: str) -> ProviderRequest:
    add_key(outbound.headers, outbound.provider, key, outbound.protocol)
    outbound.secrets = key, *outbound.secrets
    return outbound


def check_proxies(config: Config, env: Mapping[str, str]) -> None:
    """Raises `ConfigError` now for a bad proxy variable that a call would meet later."""
    urls = [url for provider in config.providers for url in (provider.base_url, provider.messages_url)]
    for url in filter(None, (*urls, *(server.url for server in config.mcp_servers))):
        proxy_for(url, env)


def proxy_for(address: str, env: Mapping[str, str]) -> URL | None:
    url = URL(address)
    variable = f"{url.scheme}_proxy"
    proxy = env.get(variable) or env.get(variable.upper())
    exempt = env.get("no_proxy") or env.get("NO_PROXY") or ""
    if not proxy or proxy_bypass_environment(f"{url.host}:{url.port}", {"no": exempt}):
        return None
    try:
        proxy_url = URL(proxy if "://" in proxy else f"http://{proxy}")
    except ValueError:
        proxy_url = URL()
    if proxy_url.scheme not in ("http", "https") or not proxy_url.host:
        raise ConfigError(f'{variable.upper()}: must be an http or https URL, such as "http://proxy.example:3128"')
    return proxy_url


def _failure(provider: Provider, error: Exception) -> HttpError:
    """The exception's own text may hold addresses and the provider's bytes, so it is not passed on."""
    match error:
        case TimeoutError():
            return HttpError(
                504, "provider_timeout", f"Provider `{provider.name}` did not accept a connection in time."
            )
        case aiohttp.ClientHttpProxyError() | aiohttp.ClientProxyConnectionError():
            reason = "the outbound proxy is down or refused the connection"
        case aiohttp.ClientConnectorCertificateError() | ssl.SSLCertVerificationError():
            reason = "its TLS certificate is not trusted (SSL_CERT_FILE names the trusted ones)"
        case aiohttp.ClientSSLError():
            reason = "the TLS handshake failed"
        case aiohttp.ClientConnectorDNSError():
            reason = "its host name was not found"
        case aiohttp.ClientConnectorError():
            reason = "nothing accepts connections at its address"
        case aiohttp.ClientResponseError():
            reason = "its reply is not valid HTTP"
        case _:
            reason = "it closed the connection without a reply"
    return HttpError(502, "provider_unreachable", f"The call to provider `{provider.name}` failed: {reason}.")
