"""Counts bad credentials by address, and shuts out an address that sends too many."""

import math
import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field
from ipaddress import IPv6Address

from counterfoil.errors import Rejection
from counterfoil.gateway.address import parse_address

_MAX_ADDRESSES = 10_000
_MAX_NAMES = 20


@dataclass(slots=True)
class _Strikes:
    until: float
    count: int = 0
    names: set[str] = field(default_factory=set)


class Lockout:
    """`limit` strikes within `count_seconds` lock an address for `lock_seconds`."""

    def __init__(
        self, limit: int, count_seconds: float, lock_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._limit = limit
        self._count_seconds = count_seconds
        self._lock_seconds = lock_seconds
        self._clock = clock
        self._strikes: OrderedDict[object, _Strikes] = OrderedDict()

    def check(self, address: str | None, name: str = "") -> None:
        """An office shares one address, so a name that has not failed from it still gets its try."""
        strikes = self._strikes.get(_origin(address))
        if strikes is None or strikes.count < self._limit or (seconds := strikes.until - self._clock()) <= 0:
            return
        if name in strikes.names or len(strikes.names) >= _MAX_NAMES:
            message = f"Too many bad credentials came from this address. Try again in {math.ceil(seconds)} s."
            raise Rejection(429, "too_many_auth_failures", message, headers={"retry-after": str(math.ceil(seconds))})

    def strike(self, address: str | None, name: str = "") -> None:
        origin, now = _origin(address), self._clock()
        strikes = self._strikes.pop(origin, None)
        if strikes is None or strikes.until <= now:
            strikes = _Strikes(now + self._count_seconds)
        strikes.count += 1
        strikes.names.add(name)
        if strikes.count == self._limit:
            strikes.until = now + self._lock_seconds
        self._strikes[origin] = strikes
        if len(self._strikes) > _MAX_ADDRESSES:
            self._strikes.popitem(last=False)


def _origin(address: str | None) -> object:
    """One IPv6 client has a whole /64 to choose from."""
    parsed = parse_address(address)
    return parsed.packed[:8] if isinstance(parsed, IPv6Address) else parsed
