"""What a call used and cost, however it ended."""

from counterfoil.config import Target
from counterfoil.gateway.call import Call
from counterfoil.pricing.cost import FREE, UNKNOWN, Cost
from counterfoil.pricing.pricer import Pricer, Tariff
from counterfoil.usage import Usage


def bill(call: Call, target: Target, pricer: Pricer) -> tuple[Usage | None, Cost]:
    meter = call.meter
    if not call.endpoint.billed or call.billed_later or not (call.outbound and call.outbound.left):
        return None, FREE
    if meter.usage is not None and meter.usage_is_final:
        cost = pricer.cost(_tariff(call, target), meter.usage, meter.side_usage, reported=meter.reported_cost)
        return meter.usage, cost
    refused = (call.provider_status or 0) >= 300 or meter.failed
    if refused and meter.usage is None and not meter.output_deltas:
        return None, FREE
    return estimate(call, target, pricer)


def estimate(call: Call, target: Target, pricer: Pricer) -> tuple[Usage | None, Cost]:
    """For a call that the provider worked on and never finished counting."""
    if not call.endpoint.billed or call.request is None:
        return None, FREE
    usage = call.meter.estimate(call.request.estimated_tokens())
    if usage is None:
        return None, UNKNOWN
    return usage, pricer.cost(_tariff(call, target), usage, call.meter.side_usage, estimated=True)


def _tariff(call: Call, target: Target) -> Tariff:
    meter = call.meter
    # The pricer caches by these, so a provider must not be able to make them large.
    return Tariff(target, call.provider_model or "", meter.model[:256], meter.service_tier[:32], meter.speed[:32])
