"""What a process says, as HTTP replies."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from counterfoil.core.errors import HttpError
from counterfoil.gateway.client import JSON
from counterfoil.mcp.call import SESSION_HEADER, McpCall
from counterfoil.wire import jsonrpc, sse
from counterfoil.wire.jsonrpc import Message

_STREAM = sse.CONTENT_TYPE, (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")
_KEEP_ALIVE_SECONDS = 15


@dataclass
class Empty:
    status: int
    headers: Sequence[tuple[bytes, bytes]] = field(default=())

    async def read(self) -> bytes:
        return b""

    def close(self) -> None:
        """It holds nothing."""


class ResponseQueue:
    """The messages for one HTTP request. They are plain JSON if the answer comes first, and else a stream."""

    def __init__(self, operation: McpCall, limit: int, on_close: Callable[["ResponseQueue"], None]) -> None:
        self.operation = operation
        self.status = 200
        self.headers: Sequence[tuple[bytes, bytes]] = _STREAM
        self.is_answered = False
        self._limit = limit
        self._on_close = on_close
        self._lines: deque[bytes] = deque()
        self._size = 0
        self._answer: Message | None = None
        self._is_over = False
        self._failure: HttpError | None = None
        self._has_news = asyncio.Event()

    def put(self, message: Message) -> None:
        """A process serves other requests too, so it is never made to wait for a slow client."""
        if self._is_over:
            return
        if self._size > self._limit:
            self.end(HttpError(499, "client_stalled", "The client read more slowly than the server wrote."))
            return
        self._lines.append(message.line)
        self._size += len(self._lines[-1])
        self._has_news.set()
        if message.is_response:
            self._answer, self.is_answered = message, True
            self.end()

    def end(self, failure: HttpError | None = None) -> None:
        if not self._is_over:
            self._is_over, self._failure = True, failure
            self._has_news.set()

    async def wait_for_head(self, session: str | None) -> None:
        if self.operation.info.method == "POST":
            await self._has_news.wait()
        if self._failure and not self._lines:
            raise self._failure
        if self._answer and len(self._lines) == 1:
            self.status, self.headers = 200 if session else _status_of(self.operation, self._answer), (JSON,)
        if session and not (self.operation.is_handshake and self._answer and self._answer.is_error):
            self.headers = (*self.headers, (SESSION_HEADER.encode(), session.encode()))

    async def read(self) -> bytes:
        while not (self._lines or self._is_over):
            self._has_news.clear()
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    await self._has_news.wait()
            except TimeoutError:
                return sse.KEEP_ALIVE
        if not self._lines:
            if self._failure:
                raise self._failure
            return b""
        line = self._lines.popleft()
        self._size -= len(line)
        return line if JSON in self.headers else sse.event(line, "message")

    def close(self) -> None:
        self._on_close(self)


def _status_of(operation: McpCall, answer: Message) -> int:
    """With no session, some errors have an HTTP status. A 400 to `server/discover` makes a client fall back."""
    refusals = jsonrpc.HEADER_MISMATCH, jsonrpc.MISSING_CAPABILITY, jsonrpc.UNSUPPORTED_VERSION
    if answer.is_error and (operation.is_handshake or answer.error_code in refusals):
        return 400
    return 404 if answer.error_code == jsonrpc.METHOD_NOT_FOUND else 200
