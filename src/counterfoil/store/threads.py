"""Runs database work for the event loop, on threads of its own."""

import asyncio
import contextvars
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from counterfoil.core.errors import StoreUnavailable

Result = TypeVar("Result")

_THREADS = 32
_LOOKUP_SECONDS = 5
_STALL_SECONDS = 3


class DatabaseThreads:
    """A thread pool for queries. A stalled database then never takes the threads that inflate and mask bodies."""

    def __init__(self) -> None:
        self._pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="database")
        self.is_stalled = False  # whether the latest probe was left waiting

    def run(self, work: Callable[..., Result], *args: object) -> asyncio.Future[Result]:
        """Run `work` to its end, which the deadlines of its statements ensure."""
        return asyncio.wrap_future(self._pool.submit(contextvars.copy_context().run, work, *args))

    async def run_for_call(self, work: Callable[..., Result], *args: object) -> Result:
        """Run work that a model call waits for. Raise `StoreUnavailable` after 5 s, or at once during a stall."""
        if self.is_stalled:
            raise StoreUnavailable("it has stopped replying")
        try:
            return await asyncio.wait_for(self.run(work, *args), _LOOKUP_SECONDS)
        except TimeoutError:
            raise StoreUnavailable(f"it did not reply within {_LOOKUP_SECONDS} s") from None

    async def probe(self, work: Callable[[], None]) -> None:
        """Run work that is normally quick. If it is not, the database counts as stalled until a probe is quick."""
        running = self.run(work)
        try:
            await asyncio.wait([running], timeout=_STALL_SECONDS)
            self.is_stalled = not running.done()
            await running
            self.is_stalled = False
        finally:
            running.cancel()

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
