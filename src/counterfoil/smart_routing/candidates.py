"""The models of the pool that could serve a call, ranked by weighing quality against cost."""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from counterfoil.config import Target
from counterfoil.config.runtime import QUALITY_TIERS, Resilience
from counterfoil.config.types import QualityTier
from counterfoil.core.errors import HttpError, Rejection
from counterfoil.gateway.provider_request import AttemptBuilder
from counterfoil.gateway.services import Services
from counterfoil.gateway.types import Call, Plan, PreparedAttempt
from counterfoil.routing.retry import RetryPolicy
from counterfoil.smart_routing.features import TIERS, Tier


class Candidate(NamedTuple):
    model: str
    quality_tier: QualityTier
    cost: int | None  # a guess, for this request
    is_resting: bool = False  # at all of its providers


def score(candidate: Candidate, tier: Tier, quality_weight: float) -> float:
    """A model below the request's tier loses much quality, and one above it gains little."""
    level = QUALITY_TIERS.index(candidate.quality_tier)
    surplus = level - TIERS.index(tier)
    quality = 0.05 * surplus if surplus >= 0 else -(surplus**2) / 2
    return quality_weight * quality - (1 - quality_weight) * level / 2


def ranked(pool: Sequence[Candidate], tier: Tier, quality_weight: float) -> list[Candidate]:
    """Within a quality tier the cheapest comes first, and then the order of the file."""
    return sorted(
        pool, key=lambda each: (each.is_resting, -score(each, tier, quality_weight), each.cost is None, each.cost or 0)
    )


ASSUMED_OUTPUT_TOKENS = 500
_NO_POOL = "Smart routing is on, but no model in counterfoil.toml has a quality_tier and auto_eligible = true."
_NOT_ALLOWED = "This key may use none of the models that `{}` chooses from. GET /v1/models lists those that it may."
_NOT_PRICED = "A budget applies to this key, and none of its models that `{}` chooses from has a known price."


class CandidatePool:
    """Finds the models of the pool that a caller may use and that can take its request."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._router = services.router
        self._admission = services.admission
        self._estimator = services.estimator
        self._breakers = services.breakers

    def candidates(self, call: Call, owners: Collection[str], *, is_capped: bool) -> list[Candidate]:
        """`owners` are the providers that hold what the request refers to. Raises `HttpError` if none is left."""
        assert call.request is not None
        if not self._router.pool:
            raise HttpError(404, "model_not_found", _NO_POOL, param="model")
        allowed = {model: tier for model, tier in self._router.pool.items() if self._admission.may_use(call, model)}
        if not allowed:
            raise Rejection(403, "model_not_allowed", _NOT_ALLOWED.format(call.request.model), param="model")
        offers = self._offers(call, allowed)
        if is_capped:
            offers = {
                model: targets for model, targets in offers.items() if self._estimator.can_price(targets[0], model)
            }
        if not offers:
            raise Rejection(403, "model_not_priced", _NOT_PRICED.format(call.request.model), param="model")
        at_owners = [model for model in offers if any(target.provider.name in owners for target in offers[model])]
        tokens = call.request.estimated_tokens()
        return [
            Candidate(
                model,
                allowed[model],
                self._estimator.guess(offers[model][0], model, tokens, ASSUMED_OUTPUT_TOKENS),
                all(self._breakers.is_cooling_down(target.provider) for target in offers[model]),
            )
            for model in at_owners or offers
        ]

    def first_usable(self, call: Call, plan: Plan, ranking: Sequence[Candidate]) -> str:
        """Return the best model, skipping any for whose providers this request cannot be translated."""
        for candidate in ranking[:-1]:
            try:
                self._first_attempt(call, plan, candidate.model)
            except HttpError:
                continue
            return candidate.model
        return ranking[-1].model

    def would_be_refused(self, call: Call, plan: Plan, model: str, left: int | None) -> bool:
        """Predict a refusal without recording it. The call itself meets it a moment later."""
        try:
            attempt = self._first_attempt(call, plan, model)
            self._admission.check_open(call)
            self._admission.check_attempt(call, attempt)
            if left is None or attempt.target.provider.is_notional:
                return False
            bound, _ = self._estimator.max_cost(call, attempt, left)
        except HttpError:
            return True
        return left < (bound.least_amount if bound else 1)

    def _offers(self, call: Call, models: Collection[str]) -> dict[str, Sequence[Target]]:
        offers, refusals = {}, []
        for model in models:
            try:
                offers[model] = self._targets(call, model)
            except HttpError as refusal:
                refusals.append(refusal)
        if not offers:
            raise refusals[0]
        return offers

    def _targets(self, call: Call, model: str) -> Sequence[Target]:
        return self._router.targets(model, call.endpoint.protocol.name, call.endpoint.is_conversation)

    def _first_attempt(self, call: Call, plan: Plan, model: str) -> PreparedAttempt:
        assert plan.request is not None
        plan = replace(plan, request=plan.request.with_model(model))
        builder = AttemptBuilder(self._services, call, plan, self._services.open_record(call))
        targets = self._targets(call, model)
        return RetryPolicy(targets, Resilience(breaker_failures=0), self._breakers, {}, builder.prepare).first()
