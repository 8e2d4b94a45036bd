"""Where a server is reached."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from counterfoil.server.listener import listen, local_url_of, url_of
from counterfoil.server.options import Options
from counterfoil.server.tls import tls_context


@dataclass(frozen=True)
class Ports:
    listeners: dict[socket.socket, ssl.SSLContext | None]
    url: str  # as it listens
    local_url: str  # for runs on this machine, and never with TLS

    def close(self) -> None:
        for listener in self.listeners:
            listener.close()


@contextmanager
def open_ports(options: Options) -> Iterator[Ports]:
    """A certificate rarely names 127.0.0.1, and a sandbox trusts no private authority. So runs get a plain port."""
    tls = tls_context(options.tls_cert, options.tls_key)
    with ExitStack() as stack:
        main = stack.enter_context(listen(options.host, options.port))
        if tls is None:
            yield Ports({main: None}, url_of(main), local_url_of(main))
        else:
            plain = stack.enter_context(listen("127.0.0.1", 0))
            yield Ports({main: tls, plain: None}, url_of(main, "https"), url_of(plain))
