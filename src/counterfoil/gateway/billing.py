"""What a call used and cost, however it ended."""

from msgspec.structs import replace

from counterfoil.config import Target
from counterfoil.core.money import MAX_AMOUNT, PICO_PER_USD
from counterfoil.core.usage import Usage
from counterfoil.gateway.call import Call
from counterfoil.pricing.cost import FREE, UNKNOWN, Cost, cost_rounded_up
from counterfoil.pricing.pricer import Pricer, RateKey
from counterfoil.profiles.models import model_profile

# Under a cap, a call with no cost on record counts at the prices of a dear model: $15 and $75 a million tokens.
_STAND_IN_INPUT_RATE = 15 * PICO_PER_USD
_STAND_IN_OUTPUT_RATE = 75 * PICO_PER_USD


def bill(call: Call, target: Target, pricer: Pricer) -> tuple[Usage | None, Cost]:
    meter = call.meter
    if not call.endpoint.billed or call.billed_later or not (call.outbound and call.outbound.left):
        return None, FREE
    if meter.usage is not None and meter.usage_is_final:
        cost = pricer.cost(
            _rate_key(call, target),
            meter.usage,
            meter.side_usage,
            reported=meter.reported_cost,
            estimated=meter.has_uncounted_work,
        )
        return meter.usage, _countable(call, meter.usage, cost)
    refused = (call.provider_status or 0) >= 300 or meter.failed
    if refused and meter.usage is None and not meter.output_deltas:
        return None, FREE
    return estimate(call, target, pricer)


def estimate(call: Call, target: Target, pricer: Pricer) -> tuple[Usage | None, Cost]:
    """For a call that the provider worked on and never finished counting."""
    if not call.endpoint.billed or call.sent is None:
        return None, FREE
    usage = call.meter.estimate(call.sent.estimated_tokens(), _most_output(call, target))
    cost = (
        UNKNOWN if usage is None else pricer.cost(_rate_key(call, target), usage, call.meter.side_usage, estimated=True)
    )
    return usage, _countable(call, usage, cost)


def may_run_on(call: Call) -> bool:
    """Whether we stopped waiting for a reply that is no stream. Its provider may finish it, and bill it."""
    return call.provider_status is None and call.sent is not None and not call.sent.is_stream


def at_worst(call: Call, cost: Cost) -> Cost:
    """For a call whose end the gateway did not see. The provider may have gone on to spend all that was held."""
    was_priced = cost.source == "estimated" and cost.prices is not None
    if call.hold is None or not was_priced or (cost.amount or 0) >= call.hold.amount:
        return cost
    return replace(cost, amount=call.hold.amount, lines=())


def as_billed(call: Call, cost: Cost) -> Cost:
    return cost.as_notional() if call.is_notional else cost


def _most_output(call: Call, target: Target) -> int | None:
    """What a budget held for. Tokens can be long, so a guess from the size of the text may pass it."""
    if not (call.meter.output_chars and call.endpoint.is_conversation and call.sent):
        return None
    asked = call.lowered_limit or call.protocol.output_limit.read(call.sent)
    limit = asked or target.max_output_tokens or model_profile(call.known_model).max_output_tokens
    return limit and limit * call.protocol.output_limit.count_outputs(call.sent)


def _countable(call: Call, usage: Usage | None, cost: Cost) -> Cost:
    """A cap would never be reached by calls of unknown cost."""
    if cost.amount is not None or call.hold is None or not call.hold.is_capped:
        return cost
    if usage is None:
        return Cost(call.hold.amount, "estimated")
    guess = cost_rounded_up(usage.prompt_tokens or 0, _STAND_IN_INPUT_RATE)
    guess += cost_rounded_up(usage.completion_tokens or 0, _STAND_IN_OUTPUT_RATE)
    return Cost(min(guess, call.hold.amount or MAX_AMOUNT), "estimated")


def _rate_key(call: Call, target: Target) -> RateKey:
    meter = call.meter
    # The pricer caches by these, so a provider must not be able to make them large.
    return RateKey(target, call.provider_model or "", meter.model[:256], meter.service_tier[:32], meter.speed[:32])
