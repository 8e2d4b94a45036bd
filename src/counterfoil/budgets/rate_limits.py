"""Calls per key in any sixty seconds, on one node.

A key's rate limit over all nodes. Each takes permits from the database, a second's worth at a time.
"""

import asyncio
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field

from counterfoil.core.errors import Rejection, StoreUnavailable
from counterfoil.store.access.nodes import PERMIT_BATCH_SECONDS, PermitBatch, return_permits, take_permits
from counterfoil.store.database import Database

logger = logging.getLogger(__name__)

_WINDOW_SECONDS = 60


class RateLimiter:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._admitted: defaultdict[int, deque[float]] = defaultdict(deque)

    def admit(self, key_id: int, per_minute: int) -> None:
        """A call that is refused here does not count, so a client that keeps trying gets its turn."""
        now, admitted = self._clock(), self._admitted[key_id]
        while admitted and admitted[0] <= now - _WINDOW_SECONDS:
            admitted.popleft()
        if len(admitted) >= per_minute:
            raise too_many(per_minute, admitted[-per_minute] + _WINDOW_SECONDS - now)
        admitted.append(now)


def too_many(per_minute: int, wait_seconds: float) -> Rejection:
    seconds = max(1, math.ceil(wait_seconds))
    message = f"This key may make {per_minute:,} calls a minute. Try again in {seconds} s."
    return Rejection(429, "rate_limit_exceeded", message, headers={"retry-after": str(seconds)})


_REFUSAL_SECONDS = 0.25  # for which a flood is refused without asking again
_ANSWER_SECONDS = 5
_ALONE_SECONDS = 5
_NO_LOT = PermitBatch(0, 0)


@dataclass
class _Permits:
    lot: PermitBatch = _NO_LOT
    left: int = 0
    per_minute: int = 0
    lapses_at: float = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)

    def give_up(self) -> PermitBatch:
        unused, self.left = PermitBatch(self.lot.id, self.left), 0
        return unused


class ClusterRateLimiter:
    """While the database is down, each node keeps the limit alone."""

    def __init__(self, database: Database, counted: str) -> None:
        self._database = database
        self._counted = counted
        self._here = RateLimiter()
        self._permits: defaultdict[int, _Permits] = defaultdict(_Permits)
        self._alone_until = 0.0

    async def admit(self, key_id: int, per_minute: int) -> None:
        if self._database.is_shared:
            await self._use_permit(key_id, self._permits[key_id], per_minute)
        self._here.admit(key_id, per_minute)

    async def keep_giving_back(self) -> None:
        """What a key that has gone quiet here did not use, the other nodes may."""
        while self._database.is_shared:
            await asyncio.sleep(PERMIT_BATCH_SECONDS)
            for key_id, permits in list(self._permits.items()):
                if permits.left and time.monotonic() > permits.lapses_at:
                    try:
                        await asyncio.to_thread(return_permits, self._database, self._rate(key_id), permits.give_up())
                    except StoreUnavailable as error:
                        self._go_alone(error)

    async def _use_permit(self, key_id: int, permits: _Permits, per_minute: int) -> None:
        async with permits.turn:
            if (now := time.monotonic()) < self._alone_until:
                return
            is_used_up = permits.lot.calls and not permits.left
            if is_used_up or now > permits.lapses_at or per_minute != permits.per_minute:
                try:
                    await self._renew(key_id, permits, per_minute, now)
                except (StoreUnavailable, TimeoutError) as error:
                    self._go_alone(error)
                    return
            if not permits.left:
                raise too_many(per_minute, permits.lot.wait_seconds)
            permits.left -= 1

    async def _renew(self, key_id: int, permits: _Permits, per_minute: int, now: float) -> None:
        wanted = 2 * (permits.lot.calls - permits.left) if now < permits.lapses_at + PERMIT_BATCH_SECONDS else 1
        asked = self._rate(key_id), per_minute, wanted, permits.give_up()
        permits.lapses_at = 0
        async with asyncio.timeout(_ANSWER_SECONDS):
            permits.lot = await asyncio.to_thread(take_permits, self._database, *asked)
        permits.left, permits.per_minute = permits.lot.calls, per_minute
        permits.lapses_at = now + PERMIT_BATCH_SECONDS if permits.left else time.monotonic() + _REFUSAL_SECONDS

    def _rate(self, key_id: int) -> str:
        return f"{self._counted}:{key_id}"

    def _go_alone(self, error: Exception) -> None:
        logger.info("Rate limits are kept by this node alone for %d s: %r", _ALONE_SECONDS, error)
        self._alone_until = time.monotonic() + _ALONE_SECONDS
