"""The first signal lets open calls end. The second cuts them off.

The certificate that a server shows.

The listening socket, and uvicorn on it.
"""

import asyncio
import errno
import logging
import re
import resource
import signal
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar
from urllib.parse import urlsplit

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from counterfoil.config import Config
from counterfoil.core.errors import ConfigError
from counterfoil.gateway.client import Receive, Send
from counterfoil.gateway.visit import Scope

logger = logging.getLogger(__name__)

SHORT_GRACE_SECONDS = 3
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
HURRY_SIGNAL = signal.SIGUSR1


class Shutdown:
    def __init__(self, grace_seconds: float = SHORT_GRACE_SECONDS) -> None:
        self.grace_seconds = grace_seconds
        self.asked = asyncio.Event()
        self.is_hurried = False

    def heed_signals(self, *, is_supervised: bool = False) -> None:
        """Ctrl-C reaches a worker twice, from the terminal and from its supervisor, so there the supervisor counts."""
        loop = asyncio.get_running_loop()
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, self.asked.set if is_supervised else self._count_signal)
        if is_supervised:
            loop.add_signal_handler(HURRY_SIGNAL, self._hurry)

    def _count_signal(self) -> None:
        self.is_hurried = self.asked.is_set()
        self.asked.set()

    def _hurry(self) -> None:
        self.is_hurried = True
        self.asked.set()

    async def greet_and_wait(self, greeting: str) -> None:
        self.heed_signals()
        print(greeting, flush=True)
        await self.asked.wait()


def tls_context(cert: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise ConfigError("--tls-cert and --tls-key: give both. They may name the same file.")
    _check_pem("--tls-cert", cert, "CERTIFICATE")
    _check_pem("--tls-key", key, "PRIVATE KEY")

    def refuse_to_ask() -> NoReturn:
        raise ConfigError(f"--tls-key: {key} needs a password. Give a key that has none.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(cert, key, refuse_to_ask)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ConfigError(f"--tls-key: {key} is not the key of the first certificate in {cert}.") from None
        raise ConfigError(f"{cert} and {key} cannot be used for TLS: {error.reason or 'one is damaged'}.") from None
    return context


def _check_pem(option: str, path: Path, label: str) -> None:
    """OpenSSL would not say which file is wrong."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{option}: {path} cannot be read: {error.strerror}") from None
    if f"{label}-----".encode() not in content:
        raise ConfigError(f"{option}: {path} holds no {label.lower()} in PEM format.")


App = Callable[[Scope, Receive, Send], Awaitable[None]]
Listeners = Mapping[socket.socket, ssl.SSLContext | None]
Result = TypeVar("Result")

_POLL_SECONDS = 0.02
_FAREWELL_SECONDS = 1
_IDLE_SECONDS = 120  # longer than clients keep a connection, so that they are the ones to close it
_BACKLOG = 2048
_H2C_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n|$)", re.IGNORECASE)
_WANTED_FILES = 10_240  # the most that macOS allows


def listen(host: str, port: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"Port {port} is in use. Stop what listens there, or pass another --port.") from None
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error.strerror}. Check --host and --port.") from None


def listener_url(listener: socket.socket, scheme: str = "http") -> str:
    host, port = listener.getsockname()[:2]
    return f"{scheme}://[{host}]:{port}" if ":" in host else f"{scheme}://{host}:{port}"


def loopback_url(listener: socket.socket) -> str:
    """For a client on this machine."""
    return listener_url(listener).replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")


def refuse_loops(config: Config, listener: socket.socket) -> None:
    """A shell that points its clients at the gateway would point the gateway at itself."""
    host, port = listener.getsockname()[:2]
    for provider in config.providers:
        address = urlsplit(provider.base_url)
        if address.port == port and address.hostname in (host, "localhost", "127.0.0.1"):
            raise ConfigError(
                f"The base URL of provider `{provider.name}` is this gateway's own address. "
                "Unset OPENAI_BASE_URL and ANTHROPIC_BASE_URL for the server: they are for its clients."
            )


async def serve_during(
    front: App, listeners: Listeners, work: Callable[[], Awaitable[Result]], stopping: Shutdown | None = None
) -> Result:
    """Open calls then get their grace. The rest are cancelled, and have been recorded when this returns."""
    _allow_more_files()
    config = uvicorn.Config(
        front,
        http=_Http1,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=_IDLE_SECONDS,
    )
    config.load()
    loop, state = asyncio.get_running_loop(), ServerState()
    servers = [
        await loop.create_server(partial(_Http1, config, state, {}), sock=listener, ssl=tls, backlog=_BACKLOG)
        for listener, tls in listeners.items()
    ]
    try:
        return await work()
    finally:
        for server, listener in zip(servers, listeners, strict=True):
            server.close()
            listener.close()
        await _wind_down(state, stopping or Shutdown())


async def _wind_down(state: ServerState, stopping: Shutdown) -> None:
    deadline = time.monotonic() + stopping.grace_seconds
    while state.tasks or state.connections:
        for connection in list(state.connections):
            if isinstance(connection, _Http1):
                connection.close_when_idle()
        if stopping.is_hurried or time.monotonic() > deadline:
            break
        await asyncio.sleep(_POLL_SECONDS)
    if cancelled := state.tasks:
        logger.warning("The server stops, and cuts off %d open requests.", len(cancelled))
        for call in cancelled:
            call.cancel()
        await asyncio.wait(cancelled, timeout=1)


class _Http1(HttpToolsProtocol):
    """Java's client offers HTTP/2 on every call, and httptools drops the body of a request that does."""

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or self.cycle.response_complete:
            head_size = data.find(b"\r\n\r\n")
            head = data if head_size < 0 else data[:head_size]
            if b"h2c" in head:
                data = _H2C_OFFER.sub(b"", head) + data[len(head) :]
        super().data_received(data)

    def close_when_idle(self) -> None:
        if not self.transport.is_closing():
            self.shutdown()
        elif self.scheme == "https" and not self.flow.write_paused:
            # An idle client does not read, and so would never answer TLS's farewell.
            self.loop.call_later(_FAREWELL_SECONDS, self.transport.abort)


def _allow_more_files() -> None:
    """Each open call takes two sockets, and a shell's default may be 256 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
