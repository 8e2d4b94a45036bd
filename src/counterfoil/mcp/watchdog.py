"""Ends an operation whose time is up, whose client has left or whose key may no longer use the server."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from counterfoil.core.errors import HttpError
from counterfoil.gateway.client import ClientConnection, hung_up
from counterfoil.mcp import call
from counterfoil.mcp.call import McpCall, Server

_RECHECK_SECONDS = 5  # a change to a key is seen at once, but nothing announces its expiry


class Watchdog:
    def __init__(self, operation: McpCall, server: Server, check: Callable[[], None]) -> None:
        self.operation = operation
        self.server = server
        self._check = check
        self._deadline = asyncio.timeout(server.settings.timeout_seconds)

    @asynccontextmanager
    async def guarding(self, client: ClientConnection) -> AsyncIterator[None]:
        """Interrupts the block with an `HttpError`."""
        watchers = asyncio.create_task(self._until_hang_up(client)), asyncio.create_task(self._keep_checking())
        try:
            async with self._deadline:
                yield
        except TimeoutError:
            self.operation.verdict = self.operation.verdict or call.timed_out(self.server.settings)
            raise self.operation.verdict from None
        finally:
            for watcher in watchers:
                watcher.cancel()

    def lift_deadline(self) -> None:
        if self.operation.verdict is None and not self._deadline.expired():
            self._deadline.reschedule(None)

    def stop(self, verdict: HttpError) -> None:
        if self.operation.verdict is None and not self._deadline.expired():
            self.operation.verdict = verdict
            self._deadline.reschedule(0)

    def check(self) -> None:
        try:
            self._check()
        except HttpError as verdict:
            self.stop(verdict)

    async def _until_hang_up(self, client: ClientConnection) -> None:
        await client.wait_for_hang_up()
        self.stop(hung_up())

    async def _keep_checking(self) -> None:
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            self.check()
