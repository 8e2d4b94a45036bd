"""A model's rates, the cost of a call, and the maximum cost that is reserved for it. Amounts are in picodollars."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from types import MappingProxyType
from typing import Literal, NamedTuple

from msgspec import Struct

from counterfoil.core import money
from counterfoil.core.money import MAX_AMOUNT, PICO_PER_USD
from counterfoil.core.usage import Bucket, Usage, known_sum

CostSource = Literal["reported", "computed", "estimated", "unknown"]

# Reserved for a call that only its provider can price. The most expensive models stay under it, with a full context.
UNPRICED_RESERVATION = 100 * PICO_PER_USD
_FULL_ANSWER_TOKENS = 4096  # a budget gives up uses of the provider's tools before it lowers an output limit below this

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


class CostLine(Struct, omit_defaults=True):
    """One line of a cost: a count of tokens or uses, and its rate."""

    bucket: Bucket
    count: int
    rate: int | None  # picodollars per million; None for a fee that has no known price
    side: str | None = None  # the kind of side usage that this line is for

    @property
    def amount(self) -> int:
        return (self.count * (self.rate or 0) + 500_000) // 1_000_000


class Cost(Struct, frozen=True, omit_defaults=True):
    """What a call cost, with the source of the figure and the lines that add up to it."""

    amount: int | None  # picodollars
    source: CostSource
    prices: str | None = None  # where the rates came from
    lines: tuple[CostLine, ...] = ()
    cache_savings: int | None = None
    notional: int | None = None  # what the lines add up to, when a subscription pays and `amount` is 0

    @property
    def worth(self) -> int | None:
        return self.amount if self.notional is None else self.notional

    def as_notional(self) -> "Cost":
        return Cost(0, "computed", self.prices, self.lines, notional=self.amount)


FREE = Cost(0, "computed")
UNKNOWN = Cost(None, "unknown")


def total_cost(costs: Sequence[Cost]) -> Cost:
    """Add up costs. The sum is as certain as its least certain part, and an unknown part makes it an estimate."""
    billed = [cost for cost in costs if cost != FREE]
    if len(billed) <= 1:
        return billed[0] if billed else FREE
    if (amount := known_sum(cost.amount for cost in billed)) is None:
        return UNKNOWN
    sources = {cost.source for cost in billed}
    is_estimate = not sources.isdisjoint(("unknown", "estimated"))
    return Cost(
        min(amount, MAX_AMOUNT),
        "estimated" if is_estimate else "computed" if "computed" in sources else "reported",
        billed[-1].prices,
        tuple(line for cost in billed for line in cost.lines),
        known_sum(cost.cache_savings for cost in billed),
        known_sum(cost.notional for cost in billed),
    )


def cost_rounded_up(count: int, rate: int) -> int:
    """Return the cost of a count at a rate in picodollars per million, rounded up."""
    return -(-count * rate // 1_000_000)


class CostBound(NamedTuple):
    """The maximum cost of a call, as a function of its output limit."""

    fixed_cost: int  # the input, and whatever else an output limit does not reduce
    output_rate: int = 0
    output_limit: int = 0
    lowest_limit: int = 0  # a response with fewer tokens would be useless
    highest_limit: int = 0  # the most that the gateway may request on the client's behalf
    tool_uses: int | None = None  # the limit that the request must set for the provider's tools, if it has any
    service_tier: str = ""  # the tier that the request must name, if any
    alternatives: tuple["CostBound", ...] = ()  # for the same request with fewer tool uses or a standard tier
    reason: str = ""  # a sentence for a refusal, if the amount is higher than the client would expect

    @property
    def amount(self) -> int:
        return self.amount_for(self.output_limit)

    @property
    def least_amount(self) -> int:
        cheapest = self.alternatives[-1] if self.alternatives else self
        return cheapest.amount_for(cheapest.lowest_limit)

    def narrowed(self, room: int) -> "CostBound":
        """Return this bound if it fits in `room`, or else the first alternative that leaves room for a full answer."""
        if self.amount <= room or not self.alternatives:
            return self
        choices = self.alternatives if self.alternatives[0].service_tier else (self, *self.alternatives)
        roomy = (each for each in choices if each.amount_for(min(each.output_limit, _FULL_ANSWER_TOKENS)) <= room)
        return next(roomy, choices[-1])._replace(alternatives=())

    def paid_by(self, amount: int, output_limit: int | None) -> "CostBound":
        """Return the first of this bound and its alternatives that a reservation covers."""
        choices = (self, *self.alternatives)
        covered = (each for each in choices if each.amount_for(output_limit or each.output_limit) <= amount)
        return next(covered, choices[-1])

    def amount_for(self, output_tokens: int) -> int:
        return self.fixed_cost + cost_rounded_up(output_tokens, self.output_rate)

    def limit_within(self, room: int) -> int:
        """Return the highest output limit whose cost fits in `room`, which lies between `least_amount` and `amount`."""
        return min((room - self.fixed_cost) * 1_000_000 // self.output_rate, self.highest_limit)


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
