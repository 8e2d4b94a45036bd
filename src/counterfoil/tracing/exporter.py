"""Spans as the body of an OTLP/HTTP request.

What waits to be sent: a lane for each destination, under one limit of bytes. Any thread may use it.

Builds spans and posts them, on a thread of its own. Each destination goes at its own pace.
"""

import asyncio
import gzip
import logging
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import aiohttp
from opentelemetry.proto.trace.v1 import trace_pb2

from counterfoil import __version__
from counterfoil.core.errors import CounterfoilError, stack_trace
from counterfoil.tracing.destinations import Destination, resource_of
from counterfoil.tracing.spans import Span, Value
from counterfoil.upstream.aiohttp_client import proxy_for

logger = logging.getLogger(__name__)

_KINDS = {
    "internal": trace_pb2.Span.SPAN_KIND_INTERNAL,
    "server": trace_pb2.Span.SPAN_KIND_SERVER,
    "client": trace_pb2.Span.SPAN_KIND_CLIENT,
}


class Export:
    """`TracesData` has the same bytes as the collector's `ExportTraceServiceRequest`."""

    def __init__(self, resource: Mapping[str, str]) -> None:
        self._message = trace_pb2.TracesData()
        of_resource = self._message.resource_spans.add()
        _fill(of_resource.resource.attributes, resource)
        self._spans = of_resource.scope_spans.add(scope={"name": "counterfoil", "version": __version__}).spans

    def add(self, spans: Iterable[Span]) -> None:
        for span in spans:
            added = self._spans.add(
                name=_utf8(span.name),
                trace_id=bytes.fromhex(span.trace_id),
                span_id=bytes.fromhex(span.span_id),
                parent_span_id=bytes.fromhex(span.parent_id or ""),
                kind=_KINDS[span.kind],
                start_time_unix_nano=span.started_us * 1000,
                end_time_unix_nano=span.finished_us * 1000,
            )
            _fill(added.attributes, span.attributes)
            if span.error is not None:
                added.status.code, added.status.message = trace_pb2.Status.STATUS_CODE_ERROR, _utf8(span.error)

    def body(self) -> bytes:
        body: bytes = self._message.SerializeToString()
        return body


def _fill(pairs: Any, attributes: Mapping[str, Value]) -> None:
    for name, value in attributes.items():
        if value is None:
            continue
        pair = pairs.add()
        pair.key = name
        if isinstance(value, str):
            pair.value.string_value = _utf8(value)
        elif isinstance(value, bool):
            pair.value.bool_value = value
        elif isinstance(value, int):
            pair.value.int_value = value
        elif isinstance(value, float):
            pair.value.double_value = value
        else:
            for text in value:
                pair.value.array_value.values.add(string_value=_utf8(text))


def _utf8(text: str) -> bytes:
    """JSON can hold half a surrogate pair, and protobuf cannot."""
    return text.encode(errors="replace")


MAX_BYTES = 32 << 20
BATCH_BYTES = 1 << 20


class PendingSpans(NamedTuple):
    """The spans of one call, request or trial. They are built only when their turn comes."""

    build: Callable[[], list[Span]]
    size: int  # about what it keeps in memory


@dataclass(slots=True, eq=False)
class DestinationQueue:
    destination: Destination
    parcels: deque[PendingSpans] = field(default_factory=deque)
    size: int = 0


class ExportQueue:
    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._lanes: dict[Destination, DestinationQueue] = {}
        self._warned_of: set[str] = set()
        self.size = 0  # with the batches that are on their way
        self.sent = 0
        self.dropped: Counter[str] = Counter()  # by reason

    def add(self, destination: Destination, parcel: PendingSpans) -> DestinationQueue | None:
        """Returns the lane if it is new, and so needs someone to empty it."""
        with self._lock:
            is_new = (lane := self._lanes.get(destination)) is None
            if lane is None:
                lane = self._lanes[destination] = DestinationQueue(destination)
            lane.parcels.append(parcel)
            lane.size += parcel.size
            self.size += parcel.size
            while self.size > self._max_bytes:
                # The longest lane pays, so that a dead backend takes no room from a live one.
                longest = max(self._lanes.values(), key=lambda each: each.size)
                self.size -= self._take_oldest(longest).size
                self._drop(longest.destination, 1, "overflow", "more is waiting than fits in memory")
        return lane if is_new else None

    def next_batch(self, lane: DestinationQueue) -> list[PendingSpans]:
        """An empty batch closes the lane. Any other is to be `settled`."""
        batch, size = [], 0
        with self._lock:
            while lane.parcels and size < BATCH_BYTES:
                batch.append(self._take_oldest(lane))
                size += batch[-1].size
            if not batch:
                del self._lanes[lane.destination]
        return batch

    def settle(self, lane: DestinationQueue, batch: list[PendingSpans], failure: str | None) -> None:
        with self._lock:
            self.size -= sum(parcel.size for parcel in batch)
            if failure is not None:
                self._drop(lane.destination, len(batch), "undelivered", failure)
                return
            self.sent += len(batch)
            if not lane.parcels:
                self._warned_of.discard(lane.destination.name)

    def keep_only(self, is_wanted: Callable[[Destination], bool]) -> None:
        with self._lock:
            for lane in self._lanes.values():
                if not is_wanted(lane.destination):
                    self.size -= lane.size
                    lane.parcels.clear()
                    lane.size = 0

    def _take_oldest(self, lane: DestinationQueue) -> PendingSpans:
        lane.size -= lane.parcels[0].size
        return lane.parcels.popleft()

    def _drop(self, destination: Destination, count: int, reason: str, why: str) -> None:
        """Warns once, until the destination has caught up."""
        self.dropped[reason] += count
        if destination.name not in self._warned_of:
            self._warned_of.add(destination.name)
            logger.warning("Spans for %s are being dropped: %s. Calls and their rows go on.", destination.name, why)


_PAUSES_SECONDS = (1, 4)  # before the second and the third try
_FLUSH_SECONDS = 2
_WORTH_ANOTHER_TRY = (429, 502, 503, 504)  # by the OTLP specification


class SpanExporter:
    def __init__(
        self,
        queue: ExportQueue,
        env: Mapping[str, str],
        resource: Mapping[str, str],
        guarded_session: Callable[[], aiohttp.ClientSession],
    ) -> None:
        self._backlog = queue
        self._env = env
        self._resource = resource
        self._guarded_session = guarded_session
        self._loop = asyncio.new_event_loop()
        self._closing = asyncio.Event()
        self._rounds: set[asyncio.Task[None]] = set()
        self._thread = threading.Thread(target=self._run, name="tracing", daemon=True)
        self._thread.start()

    def serve(self, lane: DestinationQueue) -> None:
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

    def _start_round(self, lane: DestinationQueue) -> None:
        task = self._loop.create_task(self._empty(lane))
        self._rounds.add(task)
        task.add_done_callback(self._rounds.discard)

    async def _empty(self, lane: DestinationQueue) -> None:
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

    def _encode(self, destination: Destination, batch: list[PendingSpans]) -> bytes:
        # protobuf takes a while to load, so it loads on this thread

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
                failure, retryable = f"it answered with status {status}", status in _WORTH_ANOTHER_TRY
            except (aiohttp.ClientError, TimeoutError) as error:
                failure, retryable = f"it cannot be reached ({type(error).__name__})", True
            if not retryable or self._closing.is_set() or (pause := next(pauses, None)) is None:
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
