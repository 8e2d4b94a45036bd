"""A server of the older generation may end a request's stream early, and answer when the client comes back."""

import asyncio
import time
from contextlib import suppress

from counterfoil.config.types import McpServer
from counterfoil.errors import HttpError
from counterfoil.tools.mcp import errors
from counterfoil.tools.mcp.operation import Operation
from counterfoil.tools.mcp.rows import Rows
from counterfoil.wire.jsonrpc import Id, Message

_Key = tuple[str, str | None, Id | None]


class Resumptions:
    """Keeps the row of such a request open until its answer passes, or its time is up."""

    def __init__(self, rows: Rows) -> None:
        self._rows = rows
        self._waiting: dict[_Key, tuple[Operation, asyncio.Event, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def expect(self, operation: Operation, server: McpServer) -> None:
        key, is_over = (operation.server_name, operation.session, operation.request_id), asyncio.Event()
        self._end(key, errors.cancelled())  # its id has been used again
        task = asyncio.create_task(self._wait(key, operation, server, is_over))
        self._waiting[key] = operation, is_over, task
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def answer(self, stream: Operation, answer: Message) -> None:
        if waiting := self._waiting.pop((stream.server_name, stream.session, answer.id), None):
            operation, is_over, task = waiting
            operation.answer = answer
            is_over.set()
            await task

    def cancel(self, notice: Operation, request_id: Id | None) -> None:
        self._end((notice.server_name, notice.session, request_id), errors.cancelled())

    async def close(self, verdict: HttpError) -> None:
        for key in list(self._waiting):
            self._end(key, verdict)
        await asyncio.gather(*self._tasks)

    def _end(self, key: _Key, verdict: HttpError) -> None:
        if waiting := self._waiting.pop(key, None):
            waiting[0].verdict = verdict
            waiting[1].set()

    async def _wait(self, key: _Key, operation: Operation, server: McpServer, is_over: asyncio.Event) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(operation.started + server.timeout_seconds - time.monotonic()):
                await is_over.wait()
        if not is_over.is_set():
            self._end(key, errors.timed_out(server))
        await self._rows.end(operation, operation.verdict)
