"""What waits to be sent: a lane for each destination, under one limit of bytes. Any thread may use it."""

import logging
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from counterfoil.tracing.destinations import Destination
from counterfoil.tracing.spans import Span

logger = logging.getLogger(__name__)

MAX_BYTES = 32 << 20
BATCH_BYTES = 1 << 20


class Parcel(NamedTuple):
    """The spans of one call, request or trial. They are built only when their turn comes."""

    build: Callable[[], list[Span]]
    size: int  # about what it keeps in memory


@dataclass(slots=True, eq=False)
class Lane:
    destination: Destination
    parcels: deque[Parcel] = field(default_factory=deque)
    size: int = 0


class Backlog:
    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._lanes: dict[Destination, Lane] = {}
        self._warned_of: set[str] = set()
        self.size = 0  # with the batches that are on their way
        self.sent = 0
        self.dropped: Counter[str] = Counter()  # by reason

    def add(self, destination: Destination, parcel: Parcel) -> Lane | None:
        """Returns the lane if it is new, and so needs someone to empty it."""
        with self._lock:
            is_new = (lane := self._lanes.get(destination)) is None
            if lane is None:
                lane = self._lanes[destination] = Lane(destination)
            lane.parcels.append(parcel)
            lane.size += parcel.size
            self.size += parcel.size
            while self.size > self._max_bytes:
                # The longest lane pays, so that a dead backend takes no room from a live one.
                longest = max(self._lanes.values(), key=lambda each: each.size)
                self.size -= self._take_oldest(longest).size
                self._drop(longest.destination, 1, "overflow", "more is waiting than fits in memory")
        return lane if is_new else None

    def next_batch(self, lane: Lane) -> list[Parcel]:
        """An empty batch closes the lane. Any other is to be `settled`."""
        batch, size = [], 0
        with self._lock:
            while lane.parcels and size < BATCH_BYTES:
                batch.append(self._take_oldest(lane))
                size += batch[-1].size
            if not batch:
                del self._lanes[lane.destination]
        return batch

    def settle(self, lane: Lane, batch: list[Parcel], failure: str | None) -> None:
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

    def _take_oldest(self, lane: Lane) -> Parcel:
        lane.size -= lane.parcels[0].size
        return lane.parcels.popleft()

    def _drop(self, destination: Destination, count: int, reason: str, why: str) -> None:
        """Warns once, until the destination has caught up."""
        self.dropped[reason] += count
        if destination.name not in self._warned_of:
            self._warned_of.add(destination.name)
            logger.warning("Spans for %s are being dropped: %s. Calls and their rows go on.", destination.name, why)
