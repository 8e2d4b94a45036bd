"""What was chosen for a call, and how its row explains that."""

from collections.abc import Sequence
from typing import NamedTuple

from counterfoil.core import money
from counterfoil.smart_routing.candidates import ASSUMED_OUTPUT_TOKENS, Candidate, score
from counterfoil.smart_routing.features import Assessment, Tier
from counterfoil.wire.jsontext import JsonObject

_COST_BASIS = f"a guess from the request's size, with {ASSUMED_OUTPUT_TOKENS} output tokens and no cache"


class Decision(NamedTuple):
    assessment: Assessment
    tier: Tier  # the assessment's, or the judge's
    model: str


def explained(
    decision: Decision, mode: str, pool: Sequence[Candidate], why: str, judge: JsonObject | None
) -> JsonObject:
    assessment = decision.assessment
    cost = next(each.cost for each in pool if each.model == decision.model)
    dearest = max(pool, key=lambda each: each.cost or 0)
    signals = sorted(assessment.signals, key=lambda name: -abs(assessment.signals[name]))
    reading = f"The opening reads as {assessment.tier}: {', '.join(signals).replace('_', ' ') or 'no signal'}."
    cost_estimate = savings = None
    if cost is not None:
        cost_estimate = {"usd": money.to_usd(cost), "basis": _COST_BASIS}
        basis = f"not measured: the same guess for {dearest.model}, less this one"
        savings = {"usd": money.to_usd((dearest.cost or 0) - cost), "basis": basis}
    return {
        "complexity": assessment.complexity,
        "confidence": assessment.confidence,
        "reasoning": f"{reading} {why}",
        "cost_estimate": cost_estimate,
        "savings": savings,
        "tier": decision.tier,
        "requested_model": mode,
        "resolved_model": decision.model,
        "judge": judge,
    }


def in_detail(decision: Decision, pool: Sequence[Candidate], quality_weight: float) -> JsonObject:
    candidates = [
        {
            "model": each.model,
            "quality_tier": each.quality_tier,
            "score": round(score(each, decision.tier, quality_weight), 3),
            "cost_estimate_usd": money.to_usd(each.cost),
            "resting": each.is_resting,
        }
        for each in pool
    ]
    return {"signals": dict(decision.assessment.signals), "candidates": candidates}
