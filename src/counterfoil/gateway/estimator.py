"""Works out the most that an attempt can cost, before it is sent."""

from collections import Counter, OrderedDict, deque
from collections.abc import Hashable, Sequence
from weakref import WeakSet

from counterfoil.config import Provider, Target
from counterfoil.core.errors import Rejection
from counterfoil.core.usage import Bucket, Usage
from counterfoil.gateway.types import Call, PreparedAttempt
from counterfoil.pricing.cost import Buckets, CostBound, Rates, cost_rounded_up
from counterfoil.pricing.pricer import Pricer, RateKey
from counterfoil.profiles.models import ASSUMED_OUTPUT_TOKENS, SAFE_OUTPUT_LIMIT
from counterfoil.routing.router import Router
from counterfoil.wire.base import ALL_INPUT_BUCKETS
from counterfoil.wire.jsontext import as_text
from counterfoil.wire.meter import Meter
from counterfoil.wire.request import ModelRequest
from counterfoil.wire.token_limits import TOOL_PROMPT_TOKENS, split_parts, token_bound

Outline = Counter[int]  # a hash of each part of a request

_AMPLE_ROOM = 16  # a rough bound will do while the budget has room for this many of it
_MAX_CONVERSATIONS = 256
_TURNS_PER_CONVERSATION = 4
_MAX_PARTS = 2000


class CostEstimator:
    """Bounds the cost of attempts, more tightly as it learns from those that have ended."""

    def __init__(self, pricer: Pricer, router: Router) -> None:
        self._pricer = pricer
        self._router = router
        self._prompt_tokens = PromptTokenCache()
        self._seen_reporting: WeakSet[Provider] = WeakSet()

    def max_cost(self, call: Call, attempt: PreparedAttempt, room: int) -> tuple[CostBound | None, Outline | None]:
        """Return the bound, and an outline to pass to `learn`. `room` is the picodollars that are free to reserve.

        The bound is None for an unpriced model whose provider reports costs. Any other unpriced model is refused.
        """
        request, protocol = attempt.request, attempt.endpoint.protocol
        assert request is not None
        request.check_unambiguous()
        all_rates = self._possible_rates(request, attempt.target, attempt.provider_model or "")
        image_tokens = attempt.model_profile.image_tokens
        tokens = protocol.input_bound(request, image_tokens)
        bound = _bound(attempt, request, all_rates, tokens, ALL_INPUT_BUCKETS) if all_rates else None
        if bound is None and not self._reports_cost(attempt.target.provider):
            raise _not_priced(attempt.model)
        if bound is None or bound.amount * _AMPLE_ROOM <= room or request.boundary:
            return bound, None
        outline, closer = self._prompt_tokens.bound(_conversation(call, attempt), request, image_tokens)
        tokens = min(tokens, closer or tokens)
        return _bound(attempt, request, all_rates, tokens, protocol.input_buckets(request)), outline

    def can_price(self, target: Target, model: str) -> bool:
        """Tell whether a cap could be kept on calls to this model at this provider."""
        provider = target.provider
        return self.guess(target, model, 1, 1) is not None or provider.is_notional or self._reports_cost(provider)

    def guess(self, target: Target, model: str, tokens_in: int, tokens_out: int) -> int | None:
        """Return what so many tokens cost with no cache, or None if the model has no price."""
        usage = Usage(prompt_tokens=tokens_in, completion_tokens=tokens_out)
        return self._pricer.cost(RateKey(target, target.model or model), usage).amount

    def learn(self, call: Call, attempt: PreparedAttempt, meter: Meter, outline: Outline | None) -> None:
        """Note what the provider counted and reported for an attempt that has ended."""
        if meter.reported_cost is not None:
            self._seen_reporting.add(attempt.target.provider)
        if outline and meter.usage and meter.usage.prompt_tokens and meter.usage_is_final:
            self._prompt_tokens.learn(_conversation(call, attempt), outline, meter.usage.prompt_tokens)

    def _possible_rates(self, request: ModelRequest, target: Target, model: str) -> list[Rates]:
        """Return each set of rates that the provider may bill by, or none at all if one of them is unknown."""
        provider = target.provider
        keys = [RateKey(target, model)]
        keys += [RateKey(self._router.target_at(provider, name), name) for name in request.fallback_models()]
        tier, speed = as_text(request.get("service_tier"))[:32], as_text(request.get("speed"))[:32]
        if tier or speed:
            keys += [key._replace(service_tier=tier, speed=speed) for key in keys]
        if provider.discount_percent and (
            provider.reports_cost or provider.profile.reports_cost or provider in self._seen_reporting
        ):
            # A reported cost is booked as it stands, even with `reports_cost = false`.
            keys = [key._replace(is_discounted=False) for key in keys]
        found = [rates for key in keys if (rates := self._pricer.find_rates(key))]
        return found if len(found) == len(keys) else []

    def _reports_cost(self, provider: Provider) -> bool:
        return provider in self._seen_reporting if provider.reports_cost is None else provider.reports_cost


class PromptTokenCache:
    """Bounds a request's input by what the provider counted for the conversation's earlier turns.

    Counting each byte as a token reserves about four times too much, which matters once a cap is nearly spent.
    """

    def __init__(self) -> None:
        self._turns: OrderedDict[Hashable, deque[tuple[Outline, int]]] = OrderedDict()

    def bound(self, conversation: Hashable, request: ModelRequest, image_tokens: int) -> tuple[Outline, int | None]:
        """Return the request's outline, and the lowest bound that an earlier turn gives, if there was one."""
        parts = split_parts(request)
        outline = Outline({hash(part): count for part, count in parts.items()})
        bounds = []
        for earlier, counted in self._turns.get(conversation, ()):
            new = [(part, count - earlier[hash(part)]) for part, count in parts.items() if count > earlier[hash(part)]]
            added = sum(count * (token_bound(text, image_tokens) + len(name)) for (name, text), count in new)
            bounds.append(counted + added + TOOL_PROMPT_TOKENS * any(name == "tools" for (name, _), _ in new))
        return outline, min(bounds, default=None)

    def learn(self, conversation: Hashable, outline: Outline, counted: int) -> None:
        if len(outline) > _MAX_PARTS:
            return
        self._turns.setdefault(conversation, deque(maxlen=_TURNS_PER_CONVERSATION)).append((outline, counted))
        self._turns.move_to_end(conversation)
        if len(self._turns) > _MAX_CONVERSATIONS:
            self._turns.popitem(last=False)


def _bound(
    attempt: PreparedAttempt, request: ModelRequest, all_rates: Sequence[Rates], tokens: int, inputs: Buckets
) -> CostBound | None:
    def rate(*buckets: Bucket) -> int | None:
        highest = 0
        for rates in all_rates:
            if (found := rates.highest_rate(buckets, tokens)) is None:
                return None
            highest = max(highest, found)
        return highest

    protocol = attempt.endpoint.protocol
    answers = protocol.output_limit.count_outputs(request)
    if protocol.item_bucket and (per_item := rate(protocol.item_bucket)) is not None:
        return CostBound(cost_rounded_up(answers, per_item))
    if (input_rate := rate(*inputs)) is None:
        return None
    fixed = cost_rounded_up(tokens, input_rate) + cost_rounded_up(1, rate("request") or 0)
    if not (outputs := protocol.output_buckets(request)):
        return CostBound(fixed)
    if (output_rate := rate(*outputs)) is None:
        return None
    output_rate *= answers
    if protocol.tokens_per_item or not attempt.endpoint.takes_output_limit:
        most = protocol.tokens_per_item or attempt.max_output_tokens or ASSUMED_OUTPUT_TOKENS
        return CostBound(fixed + cost_rounded_up(most, output_rate))
    known = protocol.output_limit.read(request) or attempt.max_output_tokens
    highest = known or SAFE_OUTPUT_LIMIT
    lowest = protocol.output_limit.lowest_useful(request, highest)
    return CostBound(fixed, output_rate, known or ASSUMED_OUTPUT_TOKENS, lowest, highest)


def _conversation(call: Call, attempt: PreparedAttempt) -> Hashable:
    labels = call.info.labels
    return call.caller.key_id, labels.session_id, labels.agent_id, call.info.path, attempt.model, attempt.target


def _not_priced(model: str | None) -> Rejection:
    if model is None:
        message = "A budget applies to this key, so the request must name its `model`."
    else:
        message = (
            f"A budget applies to this key, and `{model}` has no known price. An admin can set `input_cost_per_1m` "
            "and `output_cost_per_1m` for it in counterfoil.toml, to 0 if it is free."
        )
    return Rejection(403, "model_not_priced", message, param="model")
