"""Limits the calls that a key makes in any sixty seconds, on one node or across all nodes."""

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
_REFUSAL_SECONDS = 0.25  # how long a refusal is repeated without another query
_LOCAL_SECONDS = 5  # how long a node limits by itself after a database error
_NO_BATCH = PermitBatch(0, 0)


class RateLimiter:
    """A sliding-window rate limit for each key, on one node."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._admitted: defaultdict[int, deque[float]] = defaultdict(deque)

    def admit(self, key_id: int, per_minute: int) -> None:
        """Count a call, or raise `Rejection`. Refused calls do not count, so a client that retries gets its turn."""
        now, admitted = self._clock(), self._admitted[key_id]
        while admitted and admitted[0] <= now - _WINDOW_SECONDS:
            admitted.popleft()
        if len(admitted) >= per_minute:
            raise _rate_limit_exceeded(per_minute, admitted[-per_minute] + _WINDOW_SECONDS - now)
        admitted.append(now)


def _rate_limit_exceeded(per_minute: int, wait_seconds: float) -> Rejection:
    seconds = max(1, math.ceil(wait_seconds))
    message = f"This key may make {per_minute:,} calls a minute. Try again in {seconds} s."
    return Rejection(429, "rate_limit_exceeded", message, headers={"retry-after": str(seconds)})


@dataclass
class _Permits:
    batch: PermitBatch = _NO_BATCH
    left: int = 0
    per_minute: int = 0
    expires_at: float = 0
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    def release(self) -> PermitBatch:
        unused, self.left = PermitBatch(self.batch.id, self.left), 0
        return unused


class ClusterRateLimiter:
    """A rate limit for each key across all nodes, which take permits from the database a second's worth at a time.

    While the database is down, each node enforces the limit by itself.
    """

    def __init__(self, database: Database, name: str) -> None:
        self._database = database
        self._name = name
        self._local = RateLimiter()
        self._permits: defaultdict[int, _Permits] = defaultdict(_Permits)
        self._local_until = 0.0

    async def admit(self, key_id: int, per_minute: int) -> None:
        if self._database.is_shared:
            await self._use_permit(key_id, self._permits[key_id], per_minute)
        self._local.admit(key_id, per_minute)

    async def return_unused_permits(self) -> None:
        """Keep returning the expired permits of idle keys, so that other nodes can use them."""
        while self._database.is_shared:
            await asyncio.sleep(PERMIT_BATCH_SECONDS)
            for key_id, permits in list(self._permits.items()):
                if permits.left and time.monotonic() > permits.expires_at:
                    try:
                        await self._database.threads.run(
                            return_permits, self._database, self._rate_name(key_id), permits.release()
                        )
                    except StoreUnavailable as error:
                        self._fall_back(error)

    async def _use_permit(self, key_id: int, permits: _Permits, per_minute: int) -> None:
        async with permits.lock:
            if (now := time.monotonic()) < self._local_until:
                return
            is_used_up = permits.batch.calls and not permits.left
            if is_used_up or now > permits.expires_at or per_minute != permits.per_minute:
                try:
                    await self._renew(key_id, permits, per_minute, now)
                except StoreUnavailable as error:
                    self._fall_back(error)
                    return
            if not permits.left:
                raise _rate_limit_exceeded(per_minute, permits.batch.wait_seconds)
            permits.left -= 1

    async def _renew(self, key_id: int, permits: _Permits, per_minute: int, now: float) -> None:
        requested = 2 * (permits.batch.calls - permits.left) if now < permits.expires_at + PERMIT_BATCH_SECONDS else 1
        arguments = self._rate_name(key_id), per_minute, requested, permits.release()
        permits.expires_at = 0
        permits.batch = await self._database.threads.run_for_call(take_permits, self._database, *arguments)
        permits.left, permits.per_minute = permits.batch.calls, per_minute
        permits.expires_at = now + PERMIT_BATCH_SECONDS if permits.left else time.monotonic() + _REFUSAL_SECONDS

    def _rate_name(self, key_id: int) -> str:
        return f"{self._name}:{key_id}"

    def _fall_back(self, error: Exception) -> None:
        logger.info("Rate limits are enforced by this node alone for %d s: %r", _LOCAL_SECONDS, error)
        self._local_until = time.monotonic() + _LOCAL_SECONDS
