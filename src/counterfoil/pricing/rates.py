"""The rates of one model, and the cost lines that they give for a usage."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType

from counterfoil.core import money
from counterfoil.core.usage import Bucket, Usage
from counterfoil.pricing.cost import CostLine

BucketRates = dict[Bucket, int]  # picodollars per million
Buckets = tuple[Bucket, ...]

FEES: Buckets = ("web_search", "request")

# A bucket with no rate of its own costs a multiple of another. An hour of cache costs twice the input at Anthropic,
# the one provider that reports it.
_FALLBACK_RATES: Mapping[Bucket, tuple[Bucket, int]] = MappingProxyType(
    {
        "cache_read": ("input", 1),
        "cache_write": ("input", 1),
        "cache_write_1h": ("input", 2),
        "audio_input": ("input", 1),
        "image_input": ("input", 1),
        "reasoning": ("output", 1),
        "audio_output": ("output", 1),
        "image_output": ("output", 1),
    }
)


def rate_from_usd(usd: Decimal, per: int) -> int:
    """Convert a price in US dollars for `per` units to picodollars per million units."""
    return money.from_usd(usd * 1_000_000 / per)


@dataclass(frozen=True, slots=True)
class Rates:
    """A model's rate for each kind of token and fee."""

    origin: str  # where the rates came from
    rates: BucketRates
    # In rising order, the input sizes above which other rates apply to the whole request.
    tiers: tuple[tuple[int, BucketRates], ...] = ()
    _highest: dict[tuple[Buckets, int], int | None] = field(default_factory=dict, init=False, compare=False, repr=False)

    def discounted(self, percent: Decimal) -> "Rates":
        """Return these rates with a discount."""
        factor = 1 - Fraction(percent) / 100

        def lowered(rates: BucketRates) -> BucketRates:
            return {bucket: round(rate * factor) for bucket, rate in rates.items()}

        tiers = tuple((size, lowered(rates)) for size, rates in self.tiers)
        return Rates(f"{self.origin}, less {percent.normalize():f}%", lowered(self.rates), tiers)

    def rates_at(self, prompt_tokens: int) -> BucketRates:
        rates = self.rates
        for size, tier_rates in self.tiers:
            if prompt_tokens > size:
                rates = rates | tier_rates
        return rates

    def lines(self, usage: Usage, side: str | None = None) -> list[CostLine] | None:
        """Return the cost lines for a usage, or None if some of its tokens have no price."""
        rates = self.rates_at(usage.prompt_tokens or 0)
        buckets = usage.buckets()
        if images := buckets.pop("image", 0):
            if "image" in rates:
                return [CostLine("image", images, rates["image"], side)]
            if not buckets:
                return None
        if "request" in rates:
            buckets["request"] = 1
        lines = []
        for bucket, count in buckets.items():
            rate = _rate(rates, bucket)
            if rate is None and bucket not in FEES:
                return None
            lines.append(CostLine(bucket, count, rate, side))
        return lines

    def highest_rate(self, buckets: Buckets, prompt_tokens: int) -> int | None:
        """Return the highest rate of these buckets for any input up to this size, or None if none has a price."""
        passed = bisect_left(self.tiers, (prompt_tokens,))
        if (buckets, passed) not in self._highest:
            tables = [self.rates, *(self.rates_at(size + 1) for size, _ in self.tiers[:passed])]
            found = [_rate(rates, bucket) for bucket in buckets for rates in tables]
            self._highest[buckets, passed] = max([rate for rate in found if rate is not None], default=None)
        return self._highest[buckets, passed]

    def cache_savings(self, usage: Usage) -> int | None:
        """Return how much less the cache reads cost than plain input would have, or None if that is not known."""
        rates = self.rates_at(usage.prompt_tokens or 0)
        if usage.cache_read_tokens is None or "cache_read" not in rates or "input" not in rates:
            return None
        saved = CostLine("cache_read", usage.cache_read_tokens, max(rates["input"] - rates["cache_read"], 0)).amount
        return min(saved, money.MAX_AMOUNT)


def _rate(rates: BucketRates, bucket: Bucket) -> int | None:
    if bucket in rates:
        return rates[bucket]
    other, multiple = _FALLBACK_RATES.get(bucket, (bucket, 1))
    return rates[other] * multiple if other in rates else None
