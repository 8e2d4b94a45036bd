"""HTTP/1.1 connections, with limits on what a client can make the server hold before any key is checked."""

import asyncio
import math
import re
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import uvicorn
from uvicorn.protocols.http.flow_control import FlowControl
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from counterfoil.core.errors import HttpError
from counterfoil.core.ids import new_ulid
from counterfoil.wire.error_body import error_body

MAX_HEAD = 64 << 10
MAX_HEADERS = 256
_MAX_PIPELINED = 32
_TLS_CLOSE_SECONDS = 1
_H2C_OFFER = re.compile(rb"\r\nupgrade: *h2c(?=\r\n|$)", re.IGNORECASE)


@dataclass(frozen=True)
class ConnectionLimits:
    """How long, and how many, connections may wait for a request."""

    head_seconds: float = 30  # for the request line and the headers
    idle_seconds: int = 120  # longer than clients keep a connection, so that they are the ones to close it
    max_idle: int = 10_000
    max_partial_heads: int = 1000
    sweep_seconds: float = 1


class Connections(ServerState):
    """The open connections of one server."""

    def __init__(self, limits: ConnectionLimits) -> None:
        super().__init__()
        self.limits = limits
        self.partial_heads: dict[HttpConnection, None] = {}  # oldest first

    def open(self) -> list["HttpConnection"]:
        return [each for each in self.connections if isinstance(each, HttpConnection)]

    async def sweep_forever(self) -> None:
        """Enforce the deadlines of all connections, which spares each request its own timers."""
        loop = asyncio.get_running_loop()
        while True:
            await asyncio.sleep(self.limits.sweep_seconds)
            now, connections = loop.time(), self.open()
            for connection in connections:
                connection.check_deadline(now)
            idle = [each for each in connections if each.is_idle]
            if (excess := len(idle) - self.limits.max_idle) > 0:
                for connection in sorted(idle, key=lambda each: each.last_read_at)[:excess]:
                    connection.transport.close()


@dataclass(slots=True)
class _Socket:
    """The gateway's `Socket`. uvicorn sends a body of unknown length in HTTP chunks, so this does too."""

    transport: asyncio.Transport
    flow: FlowControl

    def write_now(self, chunk: bytes) -> bool:
        if self.flow.write_paused or self.transport.is_closing():
            return False
        self.transport.write(b"%x\r\n%b\r\n" % (len(chunk), chunk))
        return True

    def cut_off(self, *, at_once: bool) -> None:
        if at_once:
            self.transport.abort()
        else:
            self.transport.close()


class HttpConnection(HttpToolsProtocol):
    """One client's connection. It ignores h2c upgrades: Java always offers one, and httptools would drop the body."""

    def __init__(self, config: uvicorn.Config, connections: Connections, app_state: dict[str, Any]) -> None:
        super().__init__(config, connections, app_state)
        self._limits, self._partial_heads = connections.limits, connections.partial_heads
        self.last_read_at = self.loop.time()
        self._close_at = self.last_read_at + self._limits.head_seconds  # unless a request's head is complete by then
        self._is_in_body = False
        self._head_size = 0  # bytes since the last complete head or part of a body, so trailers count too

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = self.app_state | {"socket": _Socket(transport, self.flow)}

    @property
    def is_idle(self) -> bool:
        return self.cycle is None or self.cycle.response_complete

    def data_received(self, data: bytes) -> None:
        self.last_read_at = self.loop.time()
        if self.is_idle:
            self._close_at = min(self._close_at, self.last_read_at + self._limits.head_seconds)
            headers_size = data.find(b"\r\n\r\n")
            headers = data if headers_size < 0 else data[:headers_size]
            if b"h2c" in headers:
                data = _H2C_OFFER.sub(b"", headers) + data[len(headers) :]
        unread = memoryview(data)
        while unread and not self.transport.is_closing():
            room = MAX_HEAD - self._head_size  # the parser holds whatever it is given of a head
            self._parse(unread[:room])
            unread = unread[room:]

    def _parse(self, data: memoryview) -> None:
        self._head_size += len(data)
        super().data_received(data)  # type: ignore[arg-type]
        if not self._head_size or self.transport.is_closing():
            return
        if self._head_size >= MAX_HEAD or len(self.headers or ()) > MAX_HEADERS:
            self._refuse(_head_too_large())
        elif not self._is_in_body or self._head_size > MAX_HEAD // 64:  # less is only the framing of a chunk
            self._partial_heads[self] = None
            if len(self._partial_heads) > self._limits.max_partial_heads:
                message = f"Over {self._limits.max_partial_heads:,} connections are part-way through their headers."
                next(iter(self._partial_heads))._refuse(HttpError(408, "request_timeout", message))

    def on_message_begin(self) -> None:
        self._head_size = self._head_size or 1  # it is 0 if the last request ended in the same read
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._end_head()
        self._close_at, self._is_in_body = math.inf, True
        if len(self.headers) > MAX_HEADERS:
            self._refuse(_head_too_large())
        elif len(self.pipeline) >= _MAX_PIPELINED:
            self.transport.close()
        if not self.transport.is_closing():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._end_head()
        if not self.transport.is_closing():
            super().on_body(body)

    def on_message_complete(self) -> None:
        self._end_head()
        self._is_in_body = False
        if self.transport.is_closing():
            return
        if self.is_idle:  # the response came before the body had ended
            self._close_at = self.last_read_at + self._limits.idle_seconds
        super().on_message_complete()

    def on_response_complete(self) -> None:
        if self.pipeline or self.transport.is_closing():
            super().on_response_complete()
        else:  # where uvicorn would set a timer
            self._close_at = self.loop.time() + self._limits.idle_seconds
            self.flow.resume_reading()

    def connection_lost(self, exc: Exception | None) -> None:
        self._end_head()
        super().connection_lost(exc)

    def _end_head(self) -> None:
        self._head_size = 0
        self._partial_heads.pop(self, None)

    def check_deadline(self, now: float) -> None:
        if now > self._close_at and self._head_size:
            message = f"The request's headers did not arrive within {self._limits.head_seconds:g} s."
            self._refuse(HttpError(408, "request_timeout", message))
        elif now > self._close_at:
            self.transport.close()
        elif self._is_in_body and not self.is_idle:
            self.cycle.message_event.set()  # the body's reader gets an empty part, and checks its own deadline

    def _refuse(self, error: HttpError) -> None:
        """Close the connection, with an error unless that would be taken for part of another response."""
        self._end_head()
        if self.is_idle and not self.transport.is_closing():
            body, status = error_body(error, new_ulid()), HTTPStatus(error.status)
            head = f"HTTP/1.1 {status} {status.phrase}\r\ncontent-type: application/json\r\nconnection: close\r\n"
            self.transport.write(f"{head}content-length: {len(body)}\r\n\r\n".encode() + body)
        self.transport.close()

    def close_when_idle(self) -> None:
        if not self.transport.is_closing():
            self.shutdown()
        elif self.scheme == "https" and not self.flow.write_paused:
            # An idle client does not read, so it would never answer the TLS close_notify.
            self.loop.call_later(_TLS_CLOSE_SECONDS, self.transport.abort)


def _head_too_large() -> HttpError:
    message = f"A request may have up to {MAX_HEADERS} headers, and {MAX_HEAD >> 10} KiB of URL and headers."
    return HttpError(431, "headers_too_large", message)
