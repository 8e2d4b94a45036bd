"""Opens listening sockets, with TLS if asked, and serves HTTP on them with uvicorn."""

import asyncio
import errno
import logging
import resource
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NoReturn, TypeVar
from urllib.parse import urlsplit

import uvicorn

from counterfoil.config import Config
from counterfoil.core.errors import ConfigError
from counterfoil.gateway.client import Send
from counterfoil.gateway.request_body import BodyReader, Receive
from counterfoil.gateway.request_info import Scope
from counterfoil.server.connections import ConnectionLimits, Connections, HttpConnection
from counterfoil.server.process import Shutdown, tune_allocator

logger = logging.getLogger(__name__)

App = Callable[[Scope, Receive, Send], Awaitable[None]]
Listeners = Mapping[socket.socket, ssl.SSLContext | None]
Result = TypeVar("Result")
_POLL_SECONDS = 0.02
_BACKLOG = 2048
_MAX_OPEN_FILES = 10_240  # the most that macOS allows


def tls_context(cert: Path | None, key: Path | None) -> ssl.SSLContext | None:
    """Load the server's certificate, or return None if TLS is off. Raise ConfigError naming the bad file."""
    if cert is None and key is None:
        return None
    if cert is None or key is None:
        raise ConfigError("--tls-cert and --tls-key: give both. They may name the same file.")
    _check_pem("--tls-cert", cert, "CERTIFICATE")
    _check_pem("--tls-key", key, "PRIVATE KEY")

    def refuse_password_prompt() -> NoReturn:
        raise ConfigError(f"--tls-key: {key} needs a password. Give a key that has none.")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    try:
        context.load_cert_chain(cert, key, refuse_password_prompt)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise ConfigError(f"--tls-key: {key} is not the key of the first certificate in {cert}.") from None
        raise ConfigError(f"{cert} and {key} cannot be used for TLS: {error.reason or 'one is damaged'}.") from None
    return context


def _check_pem(option: str, path: Path, label: str) -> None:
    """Check one PEM file by itself, because OpenSSL's errors do not say which file is wrong."""
    try:
        content = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"{option}: {path} cannot be read: {error.strerror}") from None
    if f"{label}-----".encode() not in content:
        raise ConfigError(f"{option}: {path} holds no {label.lower()} in PEM format.")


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
    """Return the listener's URL for a client on this machine."""
    return listener_url(listener).replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")


def refuse_loops(config: Config, listener: socket.socket) -> None:
    """Refuse a provider whose URL is this gateway, as happens in a shell that is set up for its clients."""
    host, port = listener.getsockname()[:2]
    for provider in config.providers:
        url = urlsplit(provider.base_url)
        if url.port == port and url.hostname in (host, "localhost", "127.0.0.1"):
            raise ConfigError(
                f"The base URL of provider `{provider.name}` is this gateway's own URL. "
                "Unset OPENAI_BASE_URL and ANTHROPIC_BASE_URL for the server: they are for its clients."
            )


async def serve_during(
    app: App,
    listeners: Listeners,
    work: Callable[[], Awaitable[Result]],
    shutdown: Shutdown | None = None,
    bodies: BodyReader | None = None,
    limits: ConnectionLimits | None = None,
    *,
    owns_process: bool = True,
) -> Result:
    """Serve HTTP until `work` returns. Calls still open after the grace period are cancelled and recorded."""
    if owns_process:
        _allow_more_files()
        tune_allocator()
    limits = limits or ConnectionLimits()
    config = uvicorn.Config(
        app,
        http=HttpConnection,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
    )
    config.load()
    loop, state = asyncio.get_running_loop(), Connections(limits)
    connect = partial(HttpConnection, config, state, {"body_reader": bodies or BodyReader()})
    servers = [
        await loop.create_server(
            connect,
            sock=listener,
            ssl=tls,
            backlog=_BACKLOG,
            ssl_handshake_timeout=limits.head_seconds if tls else None,
        )
        for listener, tls in listeners.items()
    ]
    sweeper = asyncio.create_task(state.sweep_forever())
    try:
        return await work()
    finally:
        sweeper.cancel()
        for server, listener in zip(servers, listeners, strict=True):
            server.close()
            listener.close()
        await _drain(state, shutdown or Shutdown())


async def _drain(state: Connections, shutdown: Shutdown) -> None:
    deadline = time.monotonic() + shutdown.grace_seconds
    while state.tasks or state.connections:
        for connection in state.open():
            connection.close_when_idle()
        if shutdown.is_forced or time.monotonic() > deadline:
            break
        await asyncio.sleep(_POLL_SECONDS)
    if cancelled := state.tasks:
        logger.warning("The server is stopping, and cancels %d open requests.", len(cancelled))
        for call in cancelled:
            call.cancel()
        await asyncio.wait(cancelled, timeout=1)


def _allow_more_files() -> None:
    """Raise the limit on open files. Each call takes two sockets, and a shell's default may be 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    target = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else hard
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, target), hard))
