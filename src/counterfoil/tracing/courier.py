"""Builds spans and posts them, on a thread of its own. Each destination goes at its own pace."""

import asyncio
import gzip
import logging
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import Context

import aiohttp

from counterfoil.errors import CounterfoilError, stack_trace
from counterfoil.gateway.http_upstream import proxy_for
from counterfoil.tracing.backlog import BATCH_BYTES, Backlog, Lane, Parcel
from counterfoil.tracing.destinations import Destination, resource_of

logger = logging.getLogger(__name__)

_PAUSES_SECONDS = (1, 4)  # before the second and the third try
_FLUSH_SECONDS = 2
_WORTH_ANOTHER_TRY = (429, 502, 503, 504)  # by the OTLP specification


class Courier:
    def __init__(
        self,
        backlog: Backlog,
        env: Mapping[str, str],
        resource: Mapping[str, str],
        guarded_session: Callable[[], aiohttp.ClientSession],
    ) -> None:
        self._backlog = backlog
        self._env = env
        self._resource = resource
        self._guarded_session = guarded_session
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._rounds: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._run, name="tracing", daemon=True)
        self._thread.start()

    def serve(self, lane: Lane) -> None:
        # In a context of its own, or its warnings would bear the id of whichever request opened the lane.
        self._loop.call_soon_threadsafe(self._start_round, lane, context=Context())

    def close(self) -> None:
        self._loop.call_soon_threadsafe(self._closing.set)
        self._thread.join(_FLUSH_SECONDS + 1)

    def _run(self) -> None:
        self._loop.run_until_complete(self._until_closed())
        self._loop.close()

    async def _until_closed(self) -> None:
        await self._closing.wait()
        if self._rounds and (late := (await asyncio.wait(self._rounds, timeout=_FLUSH_SECONDS))[1]):
            logger.warning("Some spans were still unsent when the process ended.")
            for task in late:
                task.cancel()
            await asyncio.wait(late)

    def _start_round(self, lane: Lane) -> None:
        task = self._loop.create_task(self._empty(lane))
        self._rounds.add(task)
        task.add_done_callback(self._rounds.discard)

    async def _empty(self, lane: Lane) -> None:
        # A session each, so that no destination waits for another's connections, or gets its cookies.
        is_members = lane.destination.member_id is not None
        async with self._guarded_session() if is_members else aiohttp.ClientSession() as session:
            await self._pause(lane.destination.gather_seconds)
            while batch := self._backlog.next_batch(lane):
                try:
                    failure = await self._deliver(session, lane.destination, self._encode(lane.destination, batch))
                except CounterfoilError as refusal:
                    failure = str(refusal).rstrip(".")
                except Exception as bug:  # noqa: BLE001 - the lane must go on being emptied
                    failure = stack_trace(bug)
                self._backlog.settle(lane, batch, failure)
                if lane.size < BATCH_BYTES:
                    await self._pause(lane.destination.gather_seconds)

    def _encode(self, destination: Destination, batch: list[Parcel]) -> bytes:
        from counterfoil.tracing.otlp import Export  # protobuf takes a while to load, so it loads on this thread

        export = Export(self._resource if destination.member_id is None else resource_of({}))
        for parcel in batch:
            try:
                export.add(parcel.build())
            except Exception as bug:  # noqa: BLE001 - the rest of the batch is still good
                logger.error("The spans of a call could not be built:\n%s", stack_trace(bug))
            time.sleep(0)  # hands the interpreter to a call that waits for it, which would else wait 5 ms
        return gzip.compress(export.body(), 1) if destination.gzip else export.body()

    async def _deliver(self, session: aiohttp.ClientSession, destination: Destination, body: bytes) -> str | None:
        """Gives the reason if it fails."""
        pauses = iter(_PAUSES_SECONDS)
        while True:
            try:
                if (status := await self._post(session, destination, body)) < 300:
                    return None
                failure, may_pass = f"it answered with status {status}", status in _WORTH_ANOTHER_TRY
            except (aiohttp.ClientError, TimeoutError) as error:
                failure, may_pass = f"it cannot be reached ({type(error).__name__})", True
            if not may_pass or self._closing.is_set() or (pause := next(pauses, None)) is None:
                return failure
            await self._pause(pause)

    async def _post(self, session: aiohttp.ClientSession, destination: Destination, body: bytes) -> int:
        headers = {"content-type": "application/x-protobuf", **dict(destination.headers)}
        async with session.post(
            destination.url,
            data=body,
            headers=headers | {"content-encoding": "gzip"} if destination.gzip else headers,
            proxy=proxy_for(destination.url, self._env) if destination.member_id is None else None,
            ssl=destination.tls or True,
            allow_redirects=False,
            timeout=aiohttp.ClientTimeout(total=destination.timeout_seconds),
        ) as reply:
            return reply.status

    async def _pause(self, seconds: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._closing.wait(), seconds)
