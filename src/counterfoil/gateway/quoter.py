"""Works out the worst that a call can cost."""

from collections.abc import Hashable, Sequence
from weakref import WeakSet

from counterfoil.config import Provider, Target
from counterfoil.core.errors import Rejection
from counterfoil.core.usage import Bucket, Usage
from counterfoil.gateway.call import Call
from counterfoil.gateway.known_inputs import PromptTokenCache
from counterfoil.pricing.cost import CostBound, cost_rounded_up
from counterfoil.pricing.pricer import Pricer, RateKey
from counterfoil.pricing.rates import Buckets, Rates
from counterfoil.profiles.models import ASSUMED_OUTPUT_TOKENS, SAFE_OUTPUT_LIMIT, model_profile
from counterfoil.routing.router import Router
from counterfoil.wire.base import ALL_INPUT_BUCKETS
from counterfoil.wire.jsontext import as_text
from counterfoil.wire.request import ModelRequest

_ROOMY = 16  # A rough quote will do where the budget has room for this many of it.


class CostEstimator:
    def __init__(self, pricer: Pricer, router: Router) -> None:
        self._pricer = pricer
        self._router = router
        self._known_inputs = PromptTokenCache()
        self._seen_reporting: WeakSet[Provider] = WeakSet()

    def quote(self, call: Call, room: int) -> CostBound | None:
        """None for a model with no price whose provider will say what it cost. Others with none are refused."""
        request, target, model = call.sent, call.target, call.provider_model or ""
        assert request is not None
        assert target is not None
        request.check_one_reading()
        sheets = self._sheets(request, target, model)
        image_tokens = model_profile(call.known_model).image_tokens
        tokens = call.protocol.input_bound(request, image_tokens)
        quote = _quote(call, request, sheets, tokens, ALL_INPUT_BUCKETS) if sheets else None
        if quote is None and not self._reports_cost(target.provider):
            raise _not_priced(call.model)
        if quote is None or quote.amount * _ROOMY <= room or request.boundary:
            return quote
        call.outline, closer = self._known_inputs.bound(_conversation(call), request, image_tokens)
        buckets = call.protocol.input_buckets(request)
        return _quote(call, request, sheets, min(tokens, closer or tokens), buckets)

    def can_price(self, target: Target, model: str) -> bool:
        """Whether a cap could be kept on its calls."""
        provider = target.provider
        return self.guess(target, model, 1, 1) is not None or provider.is_notional or self._reports_cost(provider)

    def guess(self, target: Target, model: str, tokens_in: int, tokens_out: int) -> int | None:
        """What so many tokens cost, with no cache."""
        usage = Usage(prompt_tokens=tokens_in, completion_tokens=tokens_out)
        return self._pricer.cost(RateKey(target, target.model or model), usage).amount

    def learn(self, call: Call) -> None:
        """From a call that has ended."""
        meter = call.meter
        if call.target and meter.reported_cost is not None:
            self._seen_reporting.add(call.target.provider)
        if call.outline and meter.usage and meter.usage.prompt_tokens and meter.usage_is_final:
            self._known_inputs.learn(_conversation(call), call.outline, meter.usage.prompt_tokens)

    def _sheets(self, request: ModelRequest, target: Target, model: str) -> list[Rates]:
        """Each that the provider may bill by. Empty if one of them is unknown."""
        rate_keys = [RateKey(target, model)]
        rate_keys += [
            RateKey(self._router.target_at(target.provider, name), name) for name in request.stand_in_models()
        ]
        tier, speed = as_text(request.get("service_tier"))[:32], as_text(request.get("speed"))[:32]
        if tier or speed:
            rate_keys += [rate_key._replace(service_tier=tier, speed=speed) for rate_key in rate_keys]
        provider = target.provider
        if provider.discount_percent and (
            provider.reports_cost or provider.profile.reports_cost or provider in self._seen_reporting
        ):
            # A reported cost is booked as it stands, even with `reports_cost = false`.
            rate_keys = [rate_key._replace(is_discounted=False) for rate_key in rate_keys]
        sheets = [sheet for rate_key in rate_keys if (sheet := self._pricer.find_rates(rate_key))]
        return sheets if len(sheets) == len(rate_keys) else []

    def _reports_cost(self, provider: Provider) -> bool:
        return provider in self._seen_reporting if provider.reports_cost is None else provider.reports_cost


def _quote(
    call: Call, request: ModelRequest, sheets: Sequence[Rates], tokens: int, inputs: Buckets
) -> CostBound | None:
    def rate(*buckets: Bucket) -> int | None:
        highest = 0
        for sheet in sheets:
            if (found := sheet.highest_rate(buckets, tokens)) is None:
                return None
            highest = max(highest, found)
        return highest

    protocol, answers = call.protocol, call.protocol.output_limit.count_outputs(request)
    if protocol.item_bucket and (per_item := rate(protocol.item_bucket)) is not None:
        return CostBound(cost_rounded_up(answers, per_item))
    if (input_rate := rate(*inputs)) is None:
        return None
    fixed = cost_rounded_up(tokens, input_rate) + cost_rounded_up(1, rate("request") or 0)
    if not (outputs := protocol.output_buckets(request)):
        return CostBound(fixed)
    if (output_rate := rate(*outputs)) is None:
        return None
    if protocol.tokens_per_item:
        return CostBound(fixed + cost_rounded_up(answers * protocol.tokens_per_item, output_rate))
    return _with_output(call, request, fixed, output_rate * answers)


def _with_output(call: Call, request: ModelRequest, fixed: int, rate: int) -> CostBound:
    assert call.target is not None
    most = call.target.max_output_tokens or model_profile(call.known_model).max_output_tokens
    if not call.endpoint.takes_output_limit:
        return CostBound(fixed + cost_rounded_up(most or ASSUMED_OUTPUT_TOKENS, rate))
    known = call.protocol.output_limit.read(request) or most
    highest = known or SAFE_OUTPUT_LIMIT
    return CostBound(
        fixed,
        rate,
        known or ASSUMED_OUTPUT_TOKENS,
        call.protocol.output_limit.lowest_useful(request, highest),
        highest,
    )


def _conversation(call: Call) -> Hashable:
    labels = call.info.labels
    return call.caller.key_id, labels.session_id, labels.agent_id, call.info.path, call.model, call.target


def _not_priced(model: str | None) -> Rejection:
    if model is None:
        message = "A budget applies to this key, so the request must name its `model`."
    else:
        message = (
            f"A budget applies to this key, and `{model}` has no known price. An admin can set `input_cost_per_1m` "
            "and `output_cost_per_1m` for it in counterfoil.toml, to 0 if it is free."
        )
    return Rejection(403, "model_not_priced", message, param="model")
