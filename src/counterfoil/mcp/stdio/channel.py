"""Routes the messages of a stdio process to the HTTP requests that wait for them."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

from counterfoil.config.types import McpServer
from counterfoil.core.errors import HttpError
from counterfoil.gateway.client import JSON
from counterfoil.mcp.call import SESSION_HEADER, McpCall, server_failed
from counterfoil.mcp.stdio.process import Process
from counterfoil.upstream.base import ProviderResponse
from counterfoil.wire import jsonrpc, sse
from counterfoil.wire.jsonrpc import Id, Message

_STREAM = sse.CONTENT_TYPE, (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")
_KEEP_ALIVE_SECONDS = 15
_SILENT_TIMEOUTS = 3  # after this many in a row, the process counts as hung


@dataclass
class EmptyResponse:
    """An HTTP response without a body."""

    status: int
    headers: Sequence[tuple[bytes, bytes]] = field(default=())

    async def read(self) -> bytes:
        return b""

    def close(self) -> None:
        pass


class ResponseQueue:
    """The HTTP response to one request: plain JSON if its first message is the result, and otherwise a stream."""

    def __init__(self, call: McpCall, limit: int, on_close: Callable[["ResponseQueue"], None]) -> None:
        self.call = call
        self.status = 200
        self.headers: Sequence[tuple[bytes, bytes]] = _STREAM
        self.has_response = False
        self._limit = limit
        self._on_close = on_close
        self._lines: deque[bytes] = deque()
        self._size = 0
        self._rpc_response: Message | None = None
        self._is_over = False
        self._failure: HttpError | None = None
        self._changed = asyncio.Event()

    def put(self, message: Message) -> None:
        """Queue a message without ever waiting for a slow client, since the process serves other requests too."""
        if self._is_over:
            return
        if self._size > self._limit:
            self.end(HttpError(499, "client_stalled", "The client read more slowly than the server wrote."))
            return
        self._lines.append(message.line)
        self._size += len(self._lines[-1])
        self._changed.set()
        if message.is_response:
            self._rpc_response, self.has_response = message, True
            self.end()

    def end(self, failure: HttpError | None = None) -> None:
        if not self._is_over:
            self._is_over, self._failure = True, failure
            self._changed.set()

    async def wait_for_headers(self, session: str | None) -> None:
        if self.call.info.method == "POST":
            await self._changed.wait()
        if self._failure and not self._lines:
            raise self._failure
        if self._rpc_response and len(self._lines) == 1:
            self.status, self.headers = 200 if session else _http_status(self.call, self._rpc_response), (JSON,)
        if session and not (self.call.is_handshake and self._rpc_response and self._rpc_response.is_error):
            self.headers = (*self.headers, (SESSION_HEADER.encode(), session.encode()))

    async def read(self) -> bytes:
        while not (self._lines or self._is_over):
            self._changed.clear()
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    await self._changed.wait()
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


def _http_status(call: McpCall, rpc_response: Message) -> int:
    """Return the status for a response without a session. A 400 to `server/discover` makes a client fall back."""
    refusals = jsonrpc.HEADER_MISMATCH, jsonrpc.MISSING_CAPABILITY, jsonrpc.UNSUPPORTED_VERSION
    if rpc_response.is_error and (call.is_handshake or rpc_response.error_code in refusals):
        return 400
    return 404 if rpc_response.error_code == jsonrpc.METHOD_NOT_FOUND else 200


class Channel(ABC):
    """One process, and the open requests that wait for its messages."""

    session: str | None = None

    def __init__(self, settings: McpServer, process: Process, owner: str) -> None:
        self.owner = owner
        self.process = process
        self.used_at = time.monotonic()
        self.stop_reason: str | None = None  # set if the gateway stopped it
        self.has_ended = asyncio.Event()
        self._settings = settings
        self._open: dict[Id | None, ResponseQueue] = {}  # by the id that the process sees. None is the GET stream
        self._timeouts = 0
        self._idle_timer: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        return not self._open

    @abstractmethod
    async def send(self, call: McpCall) -> ProviderResponse: ...

    @abstractmethod
    def _route(self, message: Message) -> None:
        """Pass a message from the process to the request that it belongs to."""

    @abstractmethod
    def _on_queue_closed(self, key: Id | None, queue: ResponseQueue) -> None:
        """Clean up after a queue that nobody reads any more."""

    async def run(self, on_message: Callable[[Message], None]) -> str:
        def handle(message: Message) -> None:
            self._timeouts = 0
            on_message(message)
            self._route(message)

        self._restart_idle_timer()
        return await self.process.run(handle)

    def end(self, problem: str) -> None:
        for queue in self._open.values():
            queue.end(server_failed(self._settings, "mcp_server_exited", problem))
        self._cancel_idle_timer()
        self.has_ended.set()

    def stop(self, reason: str) -> None:
        if self.process.is_running:
            self.stop_reason = reason
            self.process.stop()

    def count_timeout(self) -> None:
        self._timeouts += 1
        if self._timeouts >= _SILENT_TIMEOUTS:
            self.stop("it had stopped answering")

    def _write(self, line: bytes) -> None:
        if self.process.is_backlogged:
            raise HttpError(503, "mcp_server_busy", f"MCP server `{self._settings.name}` is not reading its input.")
        self.process.write(line)
        self._restart_idle_timer()

    def _expect(self, key: Id | None, call: McpCall) -> ResponseQueue:
        queue = self._open[key] = ResponseQueue(call, self._settings.max_message_bytes, partial(self._close, key))
        self._cancel_idle_timer()
        return queue

    async def _wait_for_response(self, queue: ResponseQueue) -> ResponseQueue:
        try:
            await queue.wait_for_headers(self.session)
        except BaseException:
            queue.close()
            raise
        return queue

    def _close(self, key: Id | None, queue: ResponseQueue) -> None:
        if self._open.get(key) is queue:
            del self._open[key]
            self._on_queue_closed(key, queue)
            self._restart_idle_timer()

    def _cancel_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()

    def _restart_idle_timer(self) -> None:
        self._cancel_idle_timer()
        self.used_at = time.monotonic()
        if self.is_idle and not self.has_ended.is_set():
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(self._settings.idle_seconds, self.stop, "it was idle")
