"""Which provider a call tries next, and when. It keeps the row's account of retries and fallbacks."""

import random
from collections.abc import Callable

from counterfoil.config import Target
from counterfoil.config.runtime import Resilience
from counterfoil.core.errors import HttpError
from counterfoil.gateway.breakers import Breakers
from counterfoil.gateway.call import Call
from counterfoil.gateway.failures import Failure
from counterfoil.gateway.legs import Leg, Searches, leg_to

MAX_PROVIDERS = 10
_RESTING = Failure("circuit_open", "It was not asked, since its breaker is open.")
_UNPRICED = Failure("model_not_priced", "It was not asked: a budget applies, and the model has no price there.")


class Itinerary:
    def __init__(
        self,
        call: Call,
        settings: Resilience,
        breakers: Breakers,
        searches: Searches | None,
        lacks_a_price: Callable[[Call, Target], bool] = lambda call, target: False,
    ) -> None:
        self._call = call
        self._settings = settings
        self._breakers = breakers
        self._searches = searches
        self._lacks_a_price = lacks_a_price
        self._place = -1  # of the present target
        self._tries = 1  # of that one
        self._has_searched = False

    def first(self) -> Leg:
        """If every provider is resting, one is asked all the same: there is nothing to gain by refusing."""
        passed: list[tuple[Target, Failure]] = []
        leg = self._onward(passed, spares=True) or self._onward(passed := [], spares=False)
        if leg is None:
            raise self._refusal
        if passed:
            self._note_fallbacks(passed)
        return leg

    def after(self, failure: Failure) -> tuple[Leg, float] | None:
        """The next leg and the seconds to wait before it, or None if this failure is the answer."""
        target = self._call.target
        assert target is not None
        pause = self._pause_for(failure, target)
        if pause is not None or self._tries > 1:
            self._note_retry(target, failure, is_retried=pause is not None)
        if pause is not None:
            self._tries += 1
            return self._leg_to(target), pause
        passed = [(target, failure)]
        if (leg := self._onward(passed, spares=True)) is None:
            return None
        self._note_fallbacks(passed)
        return leg, 0

    def next_round(self) -> Leg:
        """After a web search, with the provider that asked for it."""
        self._has_searched, self._tries = True, 1
        return self._leg_to(self._call.targets[self._place])

    def _onward(self, passed: list[tuple[Target, Failure]], *, spares: bool) -> Leg | None:
        targets = self._call.targets
        for place in range(self._place + 1, min(len(targets), MAX_PROVIDERS)):
            target = targets[place]
            if place and self._lacks_a_price(self._call, target):
                passed.append((target, _UNPRICED))
                continue
            if spares and not self._breakers.lets_through(target.provider, self._settings):
                passed.append((target, _RESTING))
                continue
            try:
                leg = self._leg_to(target)
            except HttpError as refusal:
                self._refusal = refusal
                passed.append(
                    (target, Failure(refusal.code, "It was not asked: its protocol cannot carry the request."))
                )
                continue
            self._place, self._tries = place, 1
            return leg
        return None

    def _leg_to(self, target: Target) -> Leg:
        call, search = self._call, self._call.search
        if not self._has_searched:
            search = self._searches(call, target) if self._searches and call.endpoint.is_conversation else None
        return leg_to(call, target, search)

    def _pause_for(self, failure: Failure, target: Target) -> float | None:
        settings = self._settings
        if not failure.retryable or self._tries > settings.max_retries or self._breakers.is_open(target.provider):
            return None
        if failure.wait_seconds is not None:
            return failure.wait_seconds if failure.wait_seconds <= settings.max_wait_seconds else None
        doubled: float = settings.backoff_seconds * 2 ** (self._tries - 1)
        return min(doubled, settings.max_wait_seconds) * random.uniform(0.5, 1)

    def _note_retry(self, target: Target, failure: Failure, *, is_retried: bool) -> None:
        counts = {"attempt": self._tries, "total": self._settings.max_retries + 1, "retried": is_retried}
        metadata = self._call.metadata
        metadata["retry_attempts"] = [*metadata.get("retry_attempts", ()), _described(target, failure) | counts]
        metadata["retry_count"] = metadata.get("retry_count", 0) + is_retried

    def _note_fallbacks(self, passed: list[tuple[Target, Failure]]) -> None:
        metadata = self._call.metadata
        given_up = [_described(*each) | {"provider_type": each[0].provider.kind} for each in passed]
        given_up = metadata["fallback_attempts"] = [*metadata.get("fallback_attempts", ()), *given_up]
        metadata["fallback_providers"] = [each["provider"] for each in given_up]
        metadata["fallback_count"] = len(given_up)


def _described(target: Target, failure: Failure) -> dict[str, object]:
    return {
        "provider": target.provider.name,
        "status_code": failure.status,
        "error_type": failure.error_type,
        "error_message": failure.message,
    }
