"""Connections to providers: opening them, with TLS and through a proxy if need be, and keeping idle ones."""

import asyncio
import socket
import ssl
import time
from base64 import b64encode
from collections import defaultdict
from collections.abc import AsyncIterator
from typing import Any, NamedTuple, cast

from aiohappyeyeballs import start_connection
from yarl import URL

from counterfoil.upstream.response import HttpResponse, NoResponse

_IDLE_SECONDS = 30
_DNS_SECONDS = 10
_NEXT_ADDRESS_SECONDS = 0.25  # RFC 8305
_PROXY_FAILED = "the outbound proxy is down or refused the connection"


class Origin(NamedTuple):
    """Where a connection leads. Requests with the same origin can share one."""

    is_tls: bool
    host: str
    port: int
    proxy: URL | None = None

    @property
    def authority(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def proxy_credentials(self) -> str:
        """The header line for the proxy, or nothing if its URL has no user name."""
        if not (self.proxy and (self.proxy.user or self.proxy.password)):
            return ""
        login = f"{self.proxy.user or ''}:{self.proxy.password or ''}"
        return f"proxy-authorization: Basic {b64encode(login.encode()).decode()}\r\n"


class Connection(asyncio.Protocol):
    """One connection, which carries one request at a time."""

    transport: asyncio.Transport

    def __init__(self, pool: "ConnectionPool", origin: Origin) -> None:
        self.origin = origin
        self.idle_since = 0.0
        self._pool = pool
        self._response: HttpResponse | None = None
        self._upload: asyncio.Task[None] | None = None
        self._is_writable = asyncio.Event()
        self._is_writable.set()

    def send(self, provider: str, head: bytes, body: bytes | AsyncIterator[bytes], *, has_body: bool) -> HttpResponse:
        """Start to send a request. Its response may come before all of it is sent."""
        self._response = response = HttpResponse(provider, self.transport, self._release, has_body=has_body)
        if self.transport.is_closing():
            response.end()
        elif isinstance(body, bytes):
            self.transport.writelines((head, body))
        else:
            self.transport.write(head)
            self._upload = asyncio.create_task(self._send_chunks(body, response))
        return response

    async def open_tunnel(self) -> None:
        """Ask the proxy at the other end to connect to the origin."""
        address = self.origin.authority
        head = f"CONNECT {address} HTTP/1.1\r\nhost: {address}\r\n{self.origin.proxy_credentials}\r\n"
        response = self.send("", head.encode(), b"", has_body=False)
        await response.wait_for_headers()
        self._response = None
        if not 200 <= response.status < 300:
            raise NoResponse(_PROXY_FAILED)

    async def _send_chunks(self, chunks: AsyncIterator[bytes], response: HttpResponse) -> None:
        try:
            async for chunk in chunks:
                if self.transport.is_closing():
                    return
                self.transport.write(chunk)
                await self._is_writable.wait()
        except OSError as error:
            response.end(f"the request's body could not be read from the disk ({error.strerror})")

    def _release(self, is_reusable: bool) -> None:
        upload, self._upload, self._response = self._upload, None, None
        is_still_sending = (upload and upload.cancel()) or not self._is_writable.is_set()
        if is_reusable and not (is_still_sending or self.transport.get_write_buffer_size()):
            self._pool.keep(self)
        else:
            self.transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._pool.open.add(self)

    def data_received(self, data: bytes) -> None:
        if self._response:
            self._response.feed(data)
        else:
            self.transport.abort()  # such as a 408, which the next request would take for its answer

    def connection_lost(self, exc: Exception | None) -> None:
        self._pool.forget(self)
        if self._response:
            self._response.end(is_reset=exc is not None)

    def pause_writing(self) -> None:
        self._is_writable.clear()

    def resume_writing(self) -> None:
        self._is_writable.set()


class ConnectionPool:
    """Opens as many connections as are asked for, and keeps each for a while after its use."""

    def __init__(self, connect_seconds: float) -> None:
        self.open: set[Connection] = set()
        self._connect_seconds = connect_seconds
        self._idle: defaultdict[Origin, dict[Connection, None]] = defaultdict(dict)  # oldest first
        self._sweep_timer: asyncio.TimerHandle | None = None
        self._lookups: dict[tuple[str, int], tuple[float, asyncio.Task[Any]]] = {}
        self._tls_context: ssl.SSLContext | None = None
        self._loading_tls = asyncio.Lock()

    def take_idle(self, origin: Origin) -> Connection | None:
        idle = self._idle[origin]
        while idle:
            connection, _ = idle.popitem()
            if not connection.transport.is_closing():
                return connection
        return None

    def keep(self, connection: Connection) -> None:
        connection.idle_since = time.monotonic()
        self._idle[connection.origin][connection] = None
        if self._sweep_timer is None:
            self._sweep_timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._sweep)

    def forget(self, connection: Connection) -> None:
        self.open.discard(connection)
        self._idle[connection.origin].pop(connection, None)

    def close_idle(self, origin: Origin) -> None:
        while connection := self.take_idle(origin):
            connection.transport.abort()

    def close(self) -> None:
        if self._sweep_timer:
            self._sweep_timer.cancel()
        for _, lookup in self._lookups.values():
            lookup.cancel()
        for connection in list(self.open):
            connection.transport.abort()

    def _sweep(self) -> None:
        self._sweep_timer, now, next_due = None, time.monotonic(), []
        for connection in [each for idle in self._idle.values() for each in idle]:
            if (due := connection.idle_since + _IDLE_SECONDS - now) > 0:
                next_due.append(due)
            else:
                connection.transport.abort()
        if next_due:
            self._sweep_timer = asyncio.get_running_loop().call_later(max(min(next_due), 1), self._sweep)

    async def connect(self, origin: Origin) -> Connection:
        """Open a new connection. Raise `TimeoutError` if that takes too long, or else `NoResponse`."""
        connection = Connection(self, origin)
        try:
            async with asyncio.timeout(self._connect_seconds):
                if origin.proxy:
                    await self._connect_through(origin.proxy, connection)
                else:
                    await self._dial(connection, origin)
        except BaseException as error:
            if connection in self.open:
                connection.transport.abort()
                self.forget(connection)
            if isinstance(error, OSError | UnicodeError) and not isinstance(error, TimeoutError):
                raise NoResponse(describe_connect_error(error)) from None
            raise
        return connection

    async def _connect_through(self, proxy: URL, connection: Connection) -> None:
        assert proxy.raw_host and proxy.port is not None
        origin = connection.origin
        tls = await self._tls() if origin.is_tls else None
        try:
            await self._dial(connection, Origin(proxy.scheme == "https", proxy.raw_host, proxy.port))
            if origin.is_tls:
                await connection.open_tunnel()
        except (TimeoutError, ssl.SSLError):
            raise
        except (OSError, NoResponse):
            raise NoResponse(_PROXY_FAILED) from None
        if tls:
            start_tls = asyncio.get_running_loop().start_tls
            secured = await start_tls(connection.transport, connection, tls, **self._tls_options(origin))
            connection.transport = cast(asyncio.Transport, secured)

    async def _dial(self, connection: Connection, to: Origin) -> None:
        """Connect to the first of a host's addresses that accepts, and that completes the handshake if there is one."""
        addresses = await self._look_up(to.host, to.port)
        options = {"ssl": await self._tls(), **self._tls_options(to)} if to.is_tls else {}
        loop, failures = asyncio.get_running_loop(), []
        for first in range(len(addresses)):
            try:
                sock = await start_connection(addresses[first:], happy_eyeballs_delay=_NEXT_ADDRESS_SECONDS)
            except OSError as error:
                failures.append(error)
                break
            try:
                await loop.create_connection(lambda: connection, sock=sock, **options)
                return
            except (ssl.SSLError, ConnectionError) as error:
                if isinstance(error, ssl.SSLCertVerificationError):
                    raise  # the operator must learn of it, and it is seldom the fault of one address
                failures.append(error)
        raise failures[0]

    async def _look_up(self, host: str, port: int) -> Any:
        """Return a host's addresses, each of them first in turn. A burst of new connections shares one look-up."""
        expires_at, lookup = self._lookups.get((host, port), (0, None))
        if lookup is None or (lookup.done() and (lookup.exception() or expires_at < time.monotonic())):
            lookup = asyncio.create_task(asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM))
            self._lookups[host, port] = time.monotonic() + _DNS_SECONDS, lookup
        addresses = await asyncio.shield(lookup)
        in_turn = list(addresses)
        addresses.append(addresses.pop(0))
        return in_turn

    def _tls_options(self, to: Origin) -> dict[str, Any]:
        # The handshake's own limit must not come first, or it would be reported as another failure.
        return {"server_hostname": to.host.rstrip("."), "ssl_handshake_timeout": self._connect_seconds + 1}

    async def _tls(self) -> ssl.SSLContext:
        async with self._loading_tls:
            self._tls_context = self._tls_context or await asyncio.to_thread(_load_tls_context)
        return self._tls_context


def _load_tls_context() -> ssl.SSLContext:
    """Read the trusted certificates, which is too slow for the event loop."""
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    return context


def describe_connect_error(error: Exception) -> str:
    """Say in our own words why no connection was made. The exception's text may hold addresses."""
    match error:
        case ssl.SSLCertVerificationError():
            return "its TLS certificate is not trusted (SSL_CERT_FILE names the trusted ones)"
        case ssl.SSLError():
            return "the TLS handshake failed"
        case socket.gaierror() | UnicodeError():
            return "its host name was not found"
    return "nothing accepts connections at its address"
