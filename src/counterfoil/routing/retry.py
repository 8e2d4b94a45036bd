"""What follows a failed attempt: a retry, the next provider, or an open circuit breaker."""

import logging
import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any, Generic, NamedTuple, TypeVar

from counterfoil.config import Provider, Target
from counterfoil.config.runtime import Resilience
from counterfoil.core.clock import now_us
from counterfoil.core.errors import HttpError

logger = logging.getLogger(__name__)
Prepared = TypeVar("Prepared")
MAX_PROVIDERS = 10
_RETRYABLE_STATUSES = frozenset({408, 429, 500, 502, 503, 504, 529})
_UNTRANSLATABLE = "It was not called: the request cannot be translated to its protocol."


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


_BREAKER_OPEN = Failure("circuit_open", "It was not called, since its circuit breaker is open.")
_UNPRICED = Failure("model_not_priced", "It was not called: a budget applies, and the model has no price there.")


@dataclass(eq=False)
class RetryPolicy(Generic[Prepared]):
    """Walks through one call's providers, and lists its retries and fallbacks in the record's `metadata`.

    `prepare` makes the attempt for a provider. If it raises `HttpError`, that provider is skipped.
    """

    targets: Sequence[Target]
    settings: Resilience
    breakers: Breakers
    metadata: dict[str, Any]
    prepare: Callable[[Target], Prepared]
    is_unpriced: Callable[[Target], bool] = lambda target: False
    _index: int = -1  # of the current target
    _tries: int = 1  # at the current target

    def first(self) -> Prepared:
        """Return the first attempt. If every breaker is open, one provider is called anyway: refusing gains nothing."""
        skipped: list[tuple[Target, Failure]] = []
        attempt = self._advance(skipped, obey_breakers=True) or self._advance(skipped := [], obey_breakers=False)
        if attempt is None:
            raise self._refusal
        if skipped:
            self._note_fallbacks(skipped)
        return attempt

    def after(self, failure: Failure) -> tuple[Prepared, float] | None:
        """Return the next attempt and the seconds to wait before it, or None if this failure is final."""
        target = self.targets[self._index]
        delay = self._retry_delay(failure, target)
        if delay is not None or self._tries > 1:
            self._note_retry(target, failure, is_retried=delay is not None)
        if delay is not None:
            self._tries += 1
            return self.prepare(target), delay
        skipped = [(target, failure)]
        if (attempt := self._advance(skipped, obey_breakers=True)) is None:
            return None
        self._note_fallbacks(skipped)
        return attempt, 0

    def next_round(self) -> Prepared:
        """Return a further request to the provider that has just answered, with a fresh count of retries."""
        self._tries = 1
        return self.prepare(self.targets[self._index])

    def _advance(self, skipped: list[tuple[Target, Failure]], *, obey_breakers: bool) -> Prepared | None:
        for index in range(self._index + 1, min(len(self.targets), MAX_PROVIDERS)):
            target = self.targets[index]
            if index and self.is_unpriced(target):
                skipped.append((target, _UNPRICED))
            elif obey_breakers and not self.breakers.allows(target.provider, self.settings):
                skipped.append((target, _BREAKER_OPEN))
            else:
                try:
                    attempt = self.prepare(target)
                except HttpError as refusal:
                    self._refusal = refusal
                    skipped.append((target, Failure(refusal.code, _UNTRANSLATABLE)))
                else:
                    self._index, self._tries = index, 1
                    return attempt
        return None

    def _retry_delay(self, failure: Failure, target: Target) -> float | None:
        settings = self.settings
        if not failure.retryable or self._tries > settings.max_retries or self.breakers.is_open(target.provider):
            return None
        if failure.retry_after is not None:
            return failure.retry_after if failure.retry_after <= settings.max_wait_seconds else None
        backoff: float = settings.backoff_seconds * 2 ** (self._tries - 1)
        return min(backoff, settings.max_wait_seconds) * random.uniform(0.5, 1)

    def _note_retry(self, target: Target, failure: Failure, *, is_retried: bool) -> None:
        counts = {"attempt": self._tries, "total": self.settings.max_retries + 1, "retried": is_retried}
        metadata = self.metadata
        metadata["retry_attempts"] = [*metadata.get("retry_attempts", ()), _describe(target, failure) | counts]
        metadata["retry_count"] = metadata.get("retry_count", 0) + is_retried

    def _note_fallbacks(self, skipped: list[tuple[Target, Failure]]) -> None:
        metadata = self.metadata
        entries = [_describe(target, failure) | {"provider_type": target.provider.kind} for target, failure in skipped]
        entries = metadata["fallback_attempts"] = [*metadata.get("fallback_attempts", ()), *entries]
        metadata["fallback_providers"] = [entry["provider"] for entry in entries]
        metadata["fallback_count"] = len(entries)


def classify_status(status: int, headers: Mapping[bytes, bytes], *, is_callers_account: bool) -> Failure:
    """Describe an error response. A 429 on the caller's own subscription is no outage of the provider."""
    advice, is_transient = headers.get(b"x-should-retry"), status in _RETRYABLE_STATUSES
    return Failure(
        "rate_limited" if status == 429 else "server_error" if status >= 500 else "request_refused",
        f"The provider answered with status {status}.",
        status,
        retryable=advice == b"true" or (is_transient and advice != b"false"),
        is_outage=is_transient and not (status == 429 and is_callers_account),
        retry_after=parse_retry_after(headers),
    )


def parse_retry_after(headers: Mapping[bytes, bytes]) -> float | None:
    """Return the seconds that a response asks its client to wait, or None. The names must be in lower case."""
    for name, per_second in ((b"retry-after-ms", 1000), (b"retry-after", 1)):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) / per_second) >= 0:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(parsedate_to_datetime(headers[b"retry-after"].decode()).timestamp() - time.time(), 0)
    return None


def _describe(target: Target, failure: Failure) -> dict[str, object]:
    return {
        "provider": target.provider.name,
        "status_code": failure.status,
        "error_type": failure.error_type,
        "error_message": failure.message,
    }
