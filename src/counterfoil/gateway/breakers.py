"""Rests a provider that keeps failing, so that calls do not each have to find that out."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from counterfoil.config import Provider
from counterfoil.config.runtime import Resilience
from counterfoil.core.clock import now_us
from counterfoil.gateway.failures import Failure

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class BreakerState:
    failures: int = 0  # in a row
    latest: Failure | None = None
    latest_us: int = 0
    rests_until: float | None = None  # set while the breaker is open


class Breakers:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._troubles: dict[tuple[str, str], BreakerState] = {}

    def trouble_of(self, provider: Provider) -> BreakerState | None:
        return self._troubles.get(_place(provider)) if self._troubles else None

    def is_open(self, provider: Provider) -> bool:
        return (trouble := self.trouble_of(provider)) is not None and trouble.rests_until is not None

    def is_resting(self, provider: Provider) -> bool:
        """Its breaker is open, and it is not yet time to find out whether it answers again."""
        return (trouble := self.trouble_of(provider)) is not None and self._clock() < (trouble.rests_until or 0)

    def lets_through(self, provider: Provider, settings: Resilience) -> bool:
        """After each rest, one call gets through to find out."""
        trouble = self.trouble_of(provider)
        if trouble is None or trouble.rests_until is None or not settings.breaker_failures:
            return True
        if (now := self._clock()) < trouble.rests_until:
            return False
        trouble.rests_until = now + settings.breaker_seconds
        return True

    def note(self, provider: Provider, failure: Failure | None, settings: Resilience) -> None:
        if failure is None or not failure.is_outage:
            if self._troubles and (trouble := self._troubles.pop(_place(provider), None)) and trouble.rests_until:
                logger.warning("Provider `%s` answers again.", provider.name)
            return
        trouble = self._troubles.setdefault(_place(provider), BreakerState())
        trouble.failures, trouble.latest, trouble.latest_us = trouble.failures + 1, failure, now_us()
        if 0 < settings.breaker_failures <= trouble.failures:
            if trouble.rests_until is None:
                logger.warning(
                    "Provider `%s` has failed %d times in a row, and is rested.", provider.name, trouble.failures
                )
            trouble.rests_until = self._clock() + settings.breaker_seconds


def _place(provider: Provider) -> tuple[str, str]:
    """It outlasts a reload, unless that moves the provider."""
    return provider.name, provider.base_url
