"""What an attempt used and cost, however it ended."""

from msgspec.structs import replace

from counterfoil.core.money import MAX_AMOUNT
from counterfoil.core.usage import Usage
from counterfoil.gateway.ports import Reservation
from counterfoil.gateway.types import ObservedResponse, PreparedAttempt
from counterfoil.pricing.cost import FREE, UNKNOWN, Cost, cost_rounded_up
from counterfoil.pricing.pricer import Pricer, RateKey
from counterfoil.pricing.stand_ins import STAND_IN_RATES, container_fee, stand_in_fees
from counterfoil.wire.jsontext import as_text
from counterfoil.wire.meter import Meter

Priced = tuple[Usage | None, Cost]


def price_response(
    pricer: Pricer,
    attempt: PreparedAttempt,
    response: ObservedResponse,
    reservation: Reservation | None,
    is_interrupted: bool,
) -> Priced:
    """Price an attempt that reached its provider."""
    meter, request = response.meter, attempt.request
    if not attempt.endpoint.billed:
        return None, FREE
    if meter.usage is not None and meter.usage_is_final:
        cost = pricer.cost(
            _rate_key(attempt, meter),
            meter.usage,
            meter.side_usage,
            reported=meter.reported_cost,
            other_counts=meter.other_counts(),
            is_free_refusal=meter.is_free_refusal,
        )
        return meter.usage, _as_billed(attempt, _countable(attempt, meter.usage, cost, reservation))
    is_refused = (response.status or 0) >= 300 or meter.failed
    if is_refused and meter.usage is None and not meter.output_deltas:
        return None, FREE
    # A provider may finish, and bill, an unstreamed response that nobody waits for any more.
    if is_interrupted or (response.status is None and request is not None and not request.is_stream):
        return price_unfinished(pricer, attempt, meter, reservation)
    usage, cost = _estimate(pricer, attempt, meter, reservation)
    return usage, _as_billed(attempt, cost)


def price_unfinished(pricer: Pricer, attempt: PreparedAttempt, meter: Meter, reservation: Reservation | None) -> Priced:
    """Price an attempt whose end the gateway does not see. The provider may go on to spend all that was reserved."""
    usage, cost = _estimate(pricer, attempt, meter, reservation)
    if reservation and cost.prices is not None and (cost.amount or 0) < reservation.amount:
        cost = replace(cost, amount=reservation.amount, lines=())
    return usage, _as_billed(attempt, cost)


def _estimate(pricer: Pricer, attempt: PreparedAttempt, meter: Meter, reservation: Reservation | None) -> Priced:
    if not attempt.endpoint.billed or (request := attempt.request) is None:
        return None, FREE
    most_output = None
    if meter.output_chars and attempt.endpoint.is_conversation:
        # Tokens can be long, so a guess from the size of the text may pass what was reserved.
        limits = attempt.endpoint.protocol.output_limit
        limit = (reservation.output_limit if reservation else None) or limits.read(request) or attempt.max_output_tokens
        most_output = limit and limit * limits.count_outputs(request)
    usage = meter.estimate(request.estimated_tokens(), most_output)
    cost = UNKNOWN if usage is None else pricer.cost(_rate_key(attempt, meter), usage, meter.side_usage, estimated=True)
    return usage, _countable(attempt, usage, cost, reservation)


def _countable(attempt: PreparedAttempt, usage: Usage | None, cost: Cost, reservation: Reservation | None) -> Cost:
    """Replace an unknown cost under a cap with a high guess, or the cap would never be reached."""
    if reservation is None or not reservation.is_capped:
        return cost
    if cost.amount is not None:
        fees = _unknown_fees(attempt, cost)
        return replace(cost, amount=min(cost.amount + fees, MAX_AMOUNT)) if fees else cost
    if usage is None:
        return Cost(reservation.amount, "estimated")
    guess = cost_rounded_up(usage.prompt_tokens or 0, STAND_IN_RATES.rates["input"])
    guess += cost_rounded_up(usage.completion_tokens or 0, STAND_IN_RATES.rates["output"])
    guess += _unknown_fees(attempt, cost)
    return Cost(min(guess, reservation.amount or MAX_AMOUNT), "estimated", missing=cost.missing)


def _unknown_fees(attempt: PreparedAttempt, cost: Cost) -> int:
    if not (cost.missing and attempt.request):
        return 0
    memory_limits = (tool.memory_limit for tool in attempt.provider_tools(attempt.request).tools)
    return stand_in_fees(cost, max(memory_limits, key=container_fee, default=""))


def _as_billed(attempt: PreparedAttempt, cost: Cost) -> Cost:
    return cost.as_notional() if attempt.target.provider.is_notional else cost


def _rate_key(attempt: PreparedAttempt, meter: Meter) -> RateKey:
    # The pricer caches by these, so a provider must not be able to make them large.
    tier = meter.service_tier
    if not tier and attempt.request and attempt.target.provider.profile.omits_service_tier:
        tier = as_text(attempt.request.get("service_tier"))
    return RateKey(
        attempt.target,
        attempt.provider_model or "",
        meter.model[:256],
        tier[:256],
        meter.speed[:256],
        region=meter.region[:256],
        is_fallback=meter.is_fallback,
    )
