"""Ends a call whose client has left or whose provider has gone silent, and keeps a quiet stream open."""

import asyncio
import time
from types import TracebackType
from typing import Self

from counterfoil.config import Timeouts
from counterfoil.core.errors import HttpError
from counterfoil.gateway.call import Call
from counterfoil.gateway.client import ClientConnection, hung_up

# A call that ends sooner is spared the cost of a second task.
_FIRST_LOOK_SECONDS = 0.1


class Watchdog:
    """Interrupts the block that it guards with an `HttpError`. The relay only notes the time; it sets no timers."""

    def __init__(self, client: ClientConnection, call: Call, timeouts: Timeouts) -> None:
        self._client = client
        self._call = call
        self._timeouts = timeouts
        self._verdict: HttpError | None = None
        self._watcher: asyncio.Task[None] | None = None
        self.heard_at = self.wrote_at = time.monotonic()

    def __enter__(self) -> Self:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        self._first_look = task.get_loop().call_later(_FIRST_LOOK_SECONDS, self.start)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._first_look.cancel()
        if self._watcher is not None:
            self._watcher.cancel()
        if self._verdict is not None and kind is asyncio.CancelledError and self._task.uncancel() == 0:
            raise self._verdict from None

    def start(self) -> None:
        if self._watcher is None:
            self._watcher = asyncio.create_task(self._watch())

    def stop(self, verdict: HttpError) -> None:
        if self._verdict is None:
            self._verdict = verdict
            self._task.cancel()

    async def _watch(self) -> None:
        client, timeouts = self._client, self._timeouts
        while (patience := self.heard_at + timeouts.silence_seconds - time.monotonic()) > 0:
            try:
                if (due := self.wrote_at + timeouts.keepalive_seconds - time.monotonic()) <= 0:
                    async with asyncio.timeout(patience):
                        await self._keep_alive()
                    due = timeouts.keepalive_seconds
                async with asyncio.timeout(min(patience, due)):
                    await client.wait_for_hang_up()
                return self.stop(hung_up())
            except TimeoutError:
                continue
        seconds = f"{timeouts.silence_seconds:g} s"
        if client.is_writing:
            return self.stop(HttpError(499, "client_stalled", f"The client read nothing for {seconds}."))
        return self.stop(HttpError(504, "provider_timeout", f"The provider sent nothing for {seconds}."))

    async def _keep_alive(self) -> None:
        keep_alive = self._call.endpoint.protocol.stream.keep_alive
        if keep_alive and self._client.has_head and not self._client.is_writing:
            self._call.note_edit("keep_alive_sent")
            await self._client.write(keep_alive)
        self.wrote_at = time.monotonic()
