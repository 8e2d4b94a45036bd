"""Ties a session to the key that opened it. The proof is in the id, so it holds on every node and takes no memory.

A server of the older generation may end a request's stream early, and answer when the client comes back.
"""

import asyncio
import hmac
import time
from collections.abc import Callable
from contextlib import suppress

from counterfoil.config.types import McpServer
from counterfoil.core.errors import HttpError
from counterfoil.mcp import call
from counterfoil.mcp.call import SESSION_HEADER, McpCall, no_such_session
from counterfoil.mcp.recorder import McpRecorder
from counterfoil.wire.jsonrpc import Id, Message


class SessionIds:
    def __init__(self, keyed_hash: Callable[[str], str]) -> None:
        self._keyed_hash = keyed_hash

    def for_client(self, operation: McpCall, server: McpServer, session: str) -> str:
        seal = self._keyed_hash("\n".join(("MCP session", server.name, server.url or "", operation.owner, session)))
        return f"{session}.{seal}"

    def for_server(self, operation: McpCall, server: McpServer) -> str | None:
        if not (given := operation.headers.get(SESSION_HEADER)):
            return None
        session = given.rpartition(".")[0]
        if not hmac.compare_digest(given.encode(), self.for_client(operation, server, session).encode()):
            raise no_such_session()
        return session


_Key = tuple[str, str | None, Id | None]


class Resumptions:
    """Keeps the row of such a request open until its answer passes, or its time is up."""

    def __init__(self, rows: McpRecorder) -> None:
        self._rows = rows
        self._waiting: dict[_Key, tuple[McpCall, asyncio.Event, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def expect(self, operation: McpCall, server: McpServer) -> None:
        key, is_over = (operation.server_name, operation.session, operation.request_id), asyncio.Event()
        self._end(key, call.cancelled())  # its id has been used again
        task = asyncio.create_task(self._wait(key, operation, server, is_over))
        self._waiting[key] = operation, is_over, task
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def answer(self, stream: McpCall, answer: Message) -> None:
        if waiting := self._waiting.pop((stream.server_name, stream.session, answer.id), None):
            operation, is_over, task = waiting
            operation.answer = answer
            is_over.set()
            await task

    def cancel(self, notice: McpCall, request_id: Id | None) -> None:
        self._end((notice.server_name, notice.session, request_id), call.cancelled())

    async def close(self, verdict: HttpError) -> None:
        for key in list(self._waiting):
            self._end(key, verdict)
        await asyncio.gather(*self._tasks)

    def _end(self, key: _Key, verdict: HttpError) -> None:
        if waiting := self._waiting.pop(key, None):
            waiting[0].verdict = verdict
            waiting[1].set()

    async def _wait(self, key: _Key, operation: McpCall, server: McpServer, is_over: asyncio.Event) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(operation.started + server.timeout_seconds - time.monotonic()):
                await is_over.wait()
        if not is_over.is_set():
            self._end(key, call.timed_out(server))
        await self._rows.end(operation, operation.verdict)
