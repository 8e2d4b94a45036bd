"""Where a server is reached.

What `counterfoil serve` was asked for.
"""

import socket
import ssl
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from counterfoil.access.context import ServiceContext
from counterfoil.config import Config
from counterfoil.gateway.ports import Sink
from counterfoil.server.listener import SHORT_GRACE_SECONDS, listen, local_url_of, tls_context, url_of


@dataclass(frozen=True)
class Ports:
    listeners: dict[socket.socket, ssl.SSLContext | None]
    url: str  # as it listens
    local_url: str  # for runs on this machine, and never with TLS

    def close(self) -> None:
        for listener in self.listeners:
            listener.close()


@contextmanager
def open_ports(options: "Options") -> Iterator[Ports]:
    """A certificate rarely names 127.0.0.1, and a sandbox trusts no private authority. So runs get a plain port."""
    tls = tls_context(options.tls_cert, options.tls_key)
    with ExitStack() as stack:
        main = stack.enter_context(listen(options.host, options.port))
        if tls is None:
            yield Ports({main: None}, url_of(main), local_url_of(main))
        else:
            plain = stack.enter_context(listen("127.0.0.1", 0))
            yield Ports({main: tls, plain: None}, url_of(main, "https"), url_of(plain))


class DemoHooks(Protocol):
    """What `counterfoil demo` adds to a server."""

    def sink(self, sink: Sink) -> Sink: ...

    async def run(self, context: ServiceContext, url: str, link: str) -> None: ...


@dataclass(frozen=True)
class Options:
    config: Config
    data_dir: Path
    database_url: str | None
    host: str
    port: int
    env: Mapping[str, str]
    log_format: str = "text"
    log_level: str | None = None
    workers: int = 1
    grace_seconds: float = SHORT_GRACE_SECONDS
    tls_cert: Path | None = None
    tls_key: Path | None = None
    public_url: str | None = None
    sample: DemoHooks | None = None
