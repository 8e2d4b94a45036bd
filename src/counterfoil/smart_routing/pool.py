"""The models that could serve one call."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from counterfoil.config import Target
from counterfoil.config.runtime import Resilience
from counterfoil.core.errors import HttpError, Rejection
from counterfoil.gateway.admission import Admission
from counterfoil.gateway.breakers import Breakers
from counterfoil.gateway.call import Call
from counterfoil.gateway.itinerary import Itinerary
from counterfoil.gateway.legs import Searches
from counterfoil.gateway.quoter import CostEstimator
from counterfoil.routing.router import Router
from counterfoil.smart_routing.decision import ASSUMED_OUTPUT_TOKENS
from counterfoil.smart_routing.ranking import Candidate

_NO_POOL = "Smart routing is on, but no model in counterfoil.toml has a quality_tier and auto_eligible = true."
_NOT_ALLOWED = "This key may use none of the models that `{}` chooses from. GET /v1/models lists those that it may."
_NOT_PRICED = "A budget applies to this key, and none of its models that `{}` chooses from has a known price."


@dataclass(frozen=True)
class CandidatePool:
    router: Router
    admission: Admission
    estimator: CostEstimator
    breakers: Breakers
    searches: Searches | None

    def candidates(self, call: Call, keepers: Collection[str], *, is_capped: bool) -> list[Candidate]:
        """`keepers` are the providers that hold what the request refers to. Raises `HttpError` if none is left."""
        assert call.request is not None
        if not self.router.pool:
            raise HttpError(404, "model_not_found", _NO_POOL, param="model")
        allowed = {model: tier for model, tier in self.router.pool.items() if self.admission.may_use(call, model)}
        if not allowed:
            raise Rejection(403, "model_not_allowed", _NOT_ALLOWED.format(call.model), param="model")
        offers = self._offers(call, allowed)
        if is_capped:
            offers = {
                model: targets for model, targets in offers.items() if self.estimator.can_price(targets[0], model)
            }
        if not offers:
            raise Rejection(403, "model_not_priced", _NOT_PRICED.format(call.model), param="model")
        at_keepers = [model for model in offers if any(target.provider.name in keepers for target in offers[model])]
        tokens = call.request.estimated_tokens()
        return [
            Candidate(
                model,
                allowed[model],
                self.estimator.guess(offers[model][0], model, tokens, ASSUMED_OUTPUT_TOKENS),
                all(self.breakers.is_resting(target.provider) for target in offers[model]),
            )
            for model in at_keepers or offers
        ]

    def first_to_carry(self, call: Call, ranking: Sequence[Candidate]) -> str:
        """Passes over a model whose providers need a translation that cannot hold this request."""
        for candidate in ranking[:-1]:
            try:
                self._rehearsal(call, candidate.model)
            except HttpError:
                continue
            return candidate.model
        return ranking[-1].model

    def would_be_refused(self, call: Call, model: str, left: int | None) -> bool:
        """The call itself meets the refusal a moment later, and records it."""
        try:
            rehearsal = self._rehearsal(call, model)
            self.admission.check_open(rehearsal)
            self.admission.check_models(rehearsal)
            if left is None or rehearsal.is_notional:
                return False
            quote = self.estimator.quote(rehearsal, left)
        except HttpError:
            return True
        return left < (quote.least_amount if quote else 1)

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
        return self.router.targets(model, call.endpoint.protocol.name, call.endpoint.is_conversation)

    def _rehearsal(self, call: Call, model: str) -> Call:
        """A copy of the call, made ready for this model's first provider that can carry it."""
        assert call.request is not None
        copy = replace(call, asked=call.request.with_model(model), targets=self._targets(call, model))
        copy.metadata, copy.edits = {}, []
        Itinerary(copy, Resilience(breaker_failures=0), self.breakers, self.searches).first().take(copy)
        return copy
