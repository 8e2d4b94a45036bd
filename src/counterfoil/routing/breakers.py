"""Circuit breakers, which skip a provider that keeps failing so that each call need not find that out."""

import logging
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from counterfoil.config import Provider
from counterfoil.config.runtime import Resilience
from counterfoil.core.clock import now_us

logger = logging.getLogger(__name__)


class Failure(NamedTuple):
    """What went wrong with an attempt, and whether another may go better."""

    error_type: str
    message: str  # in our own words
    status: int | None = None  # the provider's
    retryable: bool = False  # at the same provider
    is_outage: bool = False  # the provider's fault, and not this request's
    retry_after: float | None = None  # seconds, if the provider named a delay


@dataclass(slots=True)
class BreakerState:
    """The recent failures of one provider."""

    failures: int = 0  # in a row
    latest: Failure | None = None
    latest_us: int = 0
    open_until: float | None = None  # set while the breaker is open


class Breakers:
    """The circuit breakers of all providers on this node."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._states: dict[tuple[str, str], BreakerState] = {}

    def get_state(self, provider: Provider) -> BreakerState | None:
        """Return None for a provider whose latest call did not fail."""
        return self._states.get(_key(provider)) if self._states else None

    def is_open(self, provider: Provider) -> bool:
        return (state := self.get_state(provider)) is not None and state.open_until is not None

    def is_cooling_down(self, provider: Provider) -> bool:
        """Tell whether the breaker is open, and it is not yet time for a trial call."""
        return (state := self.get_state(provider)) is not None and self._clock() < (state.open_until or 0)

    def allows(self, provider: Provider, settings: Resilience) -> bool:
        """Tell whether a call may go to the provider. An open breaker allows one trial call after each cool-down."""
        state = self.get_state(provider)
        if state is None or state.open_until is None or not settings.breaker_failures:
            return True
        if (now := self._clock()) < state.open_until:
            return False
        state.open_until = now + settings.breaker_seconds
        return True

    def note(self, provider: Provider, failure: Failure | None, settings: Resilience) -> None:
        """Count an outage. Any other result closes the breaker."""
        if failure is None or not failure.is_outage:
            if self._states and (state := self._states.pop(_key(provider), None)) and state.open_until:
                logger.warning("Provider `%s` answers again.", provider.name)
            return
        state = self._states.setdefault(_key(provider), BreakerState())
        state.failures, state.latest, state.latest_us = state.failures + 1, failure, now_us()
        if 0 < settings.breaker_failures <= state.failures:
            if state.open_until is None:
                message = "Provider `%s` has failed %d times in a row, so its circuit breaker is open."
                logger.warning(message, provider.name, state.failures)
            state.open_until = self._clock() + settings.breaker_seconds


def _key(provider: Provider) -> tuple[str, str]:
    # A breaker outlasts a reload of the config, unless that gives the provider another URL.
    return provider.name, provider.base_url
