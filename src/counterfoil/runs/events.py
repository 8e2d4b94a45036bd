"""Streams a job's progress as server-sent events."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field

from counterfoil.core.errors import StoreUnavailable
from counterfoil.store.database import Database
from counterfoil.store.jobs.rows import JobEvent, read_new_events
from counterfoil.wire import jsontext, sse

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.08


@dataclass
class _Feed:
    frames: list[bytes] = field(default_factory=list)  # event n is at index n - 1
    is_done: bool = False
    watchers: int = 0
    changed: asyncio.Event = field(default_factory=asyncio.Event)

    def wake(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()


class EventBroadcaster:
    """Sends job events to every watching client, with one database query per poll for all of them."""

    def __init__(self, database: Database, keepalive_seconds: float) -> None:
        self._database = database
        self._keepalive_seconds = keepalive_seconds
        self._feeds: dict[str, _Feed] = {}
        self._polling: asyncio.Task[None] | None = None
        self._is_closed = False

    async def watch(self, job_id: str, last_id: int | None) -> AsyncIterator[bytes]:
        """Yield a job's events after `last_id`. On a reconnect `meta` has no id, which would reset the client's."""
        yield _frame(0 if last_id is None else None, "meta", {"job_id": job_id, "delivery": "sse"})
        feed, sent = self._feeds.setdefault(job_id, _Feed()), last_id or 0
        feed.watchers += 1
        if self._polling is None or self._polling.done():
            self._polling = asyncio.create_task(self._poll())
        try:
            while not self._is_closed:
                if frames := feed.frames[sent:]:
                    sent += len(frames)
                    yield b"".join(frames)
                elif feed.is_done:
                    return
                else:
                    await feed.changed.wait()
                    if len(feed.frames) <= sent and not feed.is_done:
                        yield sse.KEEP_ALIVE
        finally:
            feed.watchers -= 1
            if not feed.watchers:
                del self._feeds[job_id]

    def close(self) -> None:
        """End all streams, so that their clients reconnect."""
        self._is_closed = True
        for feed in self._feeds.values():
            feed.wake()

    async def _poll(self) -> None:
        keepalive_at = time.monotonic()
        while feeds := dict(self._feeds):
            seen = {job_id: len(feed.frames) for job_id, feed in feeds.items()}
            for job_id, events in (await asyncio.to_thread(self._read_new_events, seen)).items():
                feeds[job_id].frames += [_frame(*event) for event in events]
                feeds[job_id].is_done = any(event.name == "done" for event in events)
                feeds[job_id].wake()
            if time.monotonic() - keepalive_at > self._keepalive_seconds:
                keepalive_at = time.monotonic()
                for feed in feeds.values():
                    feed.wake()
            await asyncio.sleep(_POLL_SECONDS)

    def _read_new_events(self, seen: Mapping[str, int]) -> dict[str, list[JobEvent]]:
        try:
            with self._database.read() as connection:
                return read_new_events(connection, seen)
        except StoreUnavailable as error:
            logger.debug("%s. Event streams are waiting.", error)
            return {}


def _frame(number: int | None, name: str, data: Mapping[str, object]) -> bytes:
    return (b"" if number is None else b"id: %d\n" % number) + sse.event(jsontext.dumps(data), name)
