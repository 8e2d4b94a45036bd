"""Orders the pool for a request, by weighing quality against cost."""

from collections.abc import Sequence
from typing import NamedTuple

from counterfoil.config.smart_routing import QUALITY_TIERS
from counterfoil.config.types import QualityTier
from counterfoil.smart_routing.heuristic import TIERS, Tier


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
