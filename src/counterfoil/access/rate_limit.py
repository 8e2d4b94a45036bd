"""Calls per key in any sixty seconds, on one node."""

import math
import time
from collections import defaultdict, deque
from collections.abc import Callable

from counterfoil.errors import Rejection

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
