"""The listening socket, and uvicorn on it."""

import asyncio
import contextlib
import errno
import re
import resource
import signal
import socket
from collections.abc import Awaitable, Callable, Iterator
from typing import Generic, TypeVar
from urllib.parse import urlsplit

import uvicorn
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from counterfoil.config import Config
from counterfoil.errors import ConfigError
from counterfoil.gateway.client import Receive, Send
from counterfoil.gateway.visit import Scope

App = Callable[[Scope, Receive, Send], Awaitable[None]]
Result = TypeVar("Result")

_GRACE_SECONDS = 3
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


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def local_url_of(listener: socket.socket) -> str:
    """For a client on this machine."""
    return url_of(listener).replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")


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


async def greet_and_await_signal(greeting: str) -> None:
    stopping = asyncio.Event()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, stopping.set)
    print(greeting, flush=True)
    await stopping.wait()


async def serve_until_signal(
    front: App, listener: socket.socket, greeting: str, on_signal: Callable[[], None] = lambda: None
) -> None:
    async def greet_and_wait() -> None:
        await greet_and_await_signal(greeting)
        on_signal()

    _allow_more_files()
    await serve_during(front, listener, greet_and_wait)


async def serve_during(front: App, listener: socket.socket, work: Callable[[], Awaitable[Result]]) -> Result:
    """Open calls then get a moment to end. The rest are cancelled, and have been recorded when this returns."""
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
        backlog=_BACKLOG,
        timeout_keep_alive=_IDLE_SECONDS,
        timeout_graceful_shutdown=_GRACE_SECONDS,
    )
    server = _Server(config, work)
    await server.serve([listener])
    if cancelled := server.server_state.tasks:
        for call in cancelled:
            if not call.cancelling():
                call.cancel()
        await asyncio.wait(cancelled, timeout=1)
    return server.result


class _Http1(HttpToolsProtocol):
    """Java's client offers HTTP/2 on every call, and httptools drops the body of a request that does."""

    def data_received(self, data: bytes) -> None:
        if self.cycle is None or self.cycle.response_complete:
            head_size = data.find(b"\r\n\r\n")
            head = data if head_size < 0 else data[:head_size]
            if b"h2c" in head:
                data = _H2C_OFFER.sub(b"", head) + data[len(head) :]
        super().data_received(data)


class _Server(uvicorn.Server, Generic[Result]):
    result: Result

    def __init__(self, config: uvicorn.Config, work: Callable[[], Awaitable[Result]]) -> None:
        super().__init__(config)
        self._work = work

    async def main_loop(self) -> None:
        self.result = await self._work()

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """uvicorn's own would raise the signal again on the way out, before the journal has drained."""
        yield


def _allow_more_files() -> None:
    """Each open call takes two sockets, and a shell's default may be 256 files."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _WANTED_FILES if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, wanted), hard))
