"""A process, and the HTTP requests that wait for it."""

import asyncio
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

from counterfoil.config.types import McpServer
from counterfoil.core.errors import HttpError
from counterfoil.mcp.call import McpCall, server_failed
from counterfoil.mcp.stdio.process import Process
from counterfoil.mcp.stdio.responses import ResponseQueue
from counterfoil.upstream.base import ProviderResponse
from counterfoil.wire.jsonrpc import Id, Message

_SILENT_TIMEOUTS = 3  # in a row, and the process counts as hung


class Channel(ABC):
    session: str | None = None

    def __init__(self, settings: McpServer, process: Process, owner: str) -> None:
        self.owner = owner
        self.process = process
        self.used_at = time.monotonic()
        self.stop_reason: str | None = None  # set if the gateway stopped it
        self.has_ended = asyncio.Event()
        self._settings = settings
        self._open: dict[Id | None, ResponseQueue] = {}  # by the id that the process sees. None is the standing stream
        self._timeouts = 0
        self._idle_timer: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        return not self._open

    @abstractmethod
    async def send(self, operation: McpCall) -> ProviderResponse: ...

    @abstractmethod
    def _route(self, message: Message) -> None:
        """Hands a message of the process to the request that it is for."""

    @abstractmethod
    def _closed(self, key: Id | None, outbox: ResponseQueue) -> None:
        """Nobody reads this outbox any more."""

    async def run(self, on_message: Callable[[Message], None]) -> str:
        def hear(message: Message) -> None:
            self._timeouts = 0
            on_message(message)
            self._route(message)

        self._rest()
        return await self.process.run(hear)

    def end(self, what: str) -> None:
        for outbox in self._open.values():
            outbox.end(server_failed(self._settings, "mcp_server_exited", what))
        self._wake()
        self.has_ended.set()

    def stop(self, reason: str) -> None:
        if self.process.is_wanted:
            self.stop_reason = reason
            self.process.stop()

    def note_timeout(self) -> None:
        self._timeouts += 1
        if self._timeouts >= _SILENT_TIMEOUTS:
            self.stop("it had stopped answering")

    def _write(self, line: bytes) -> None:
        if self.process.is_behind:
            raise HttpError(503, "mcp_server_busy", f"MCP server `{self._settings.name}` is not reading its input.")
        self.process.write(line)
        self._rest()

    def _expect(self, key: Id | None, operation: McpCall) -> ResponseQueue:
        outbox = self._open[key] = ResponseQueue(
            operation, self._settings.max_message_bytes, lambda it: self._close(key, it)
        )
        self._wake()
        return outbox

    async def _reply_from(self, outbox: ResponseQueue) -> ResponseQueue:
        try:
            await outbox.wait_for_head(self.session)
        except BaseException:
            outbox.close()
            raise
        return outbox

    def _close(self, key: Id | None, outbox: ResponseQueue) -> None:
        if self._open.get(key) is outbox:
            del self._open[key]
            self._closed(key, outbox)
            self._rest()

    def _wake(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()

    def _rest(self) -> None:
        self._wake()
        self.used_at = time.monotonic()
        if self.is_idle and not self.has_ended.is_set():
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(self._settings.idle_seconds, self.stop, "it was idle")
