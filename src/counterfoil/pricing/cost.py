"""A cost, with the arithmetic behind it.

The most that a call can cost, known before it leaves.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from counterfoil.core.money import MAX_AMOUNT, PICO_PER_USD
from counterfoil.core.usage import Bucket, known_sum

CostSource = Literal["reported", "computed", "estimated", "unknown"]


class CostLine(Struct, omit_defaults=True):
    bucket: Bucket
    count: int
    rate: int | None  # picodollars per million; None for a fee that has no known price
    side: str | None = None  # the kind of side usage that this line is for

    @property
    def amount(self) -> int:
        return (self.count * (self.rate or 0) + 500_000) // 1_000_000


class Cost(Struct, frozen=True, omit_defaults=True):
    amount: int | None  # picodollars
    source: CostSource
    prices: str | None = None  # where the rates came from
    lines: tuple[CostLine, ...] = ()
    cache_savings: int | None = None
    notional: int | None = None  # what the lines come to, where a subscription pays and `amount` is 0

    @property
    def worth(self) -> int | None:
        return self.amount if self.notional is None else self.notional

    def as_notional(self) -> "Cost":
        return Cost(0, "computed", self.prices, self.lines, notional=self.amount)


FREE = Cost(0, "computed")
UNKNOWN = Cost(None, "unknown")


def total_cost(costs: Sequence[Cost]) -> Cost:
    """As sure as its least sure part. Beside known parts, an unknown one makes the sum an estimate."""
    billed = [cost for cost in costs if cost != FREE]
    if len(billed) <= 1:
        return billed[0] if billed else FREE
    if (amount := known_sum(cost.amount for cost in billed)) is None:
        return UNKNOWN
    sources = {cost.source for cost in billed}
    is_guessed = not sources.isdisjoint(("unknown", "estimated"))
    return Cost(
        min(amount, MAX_AMOUNT),
        "estimated" if is_guessed else "computed" if "computed" in sources else "reported",
        billed[-1].prices,
        tuple(line for cost in billed for line in cost.lines),
        known_sum(cost.cache_savings for cost in billed),
        known_sum(cost.notional for cost in billed),
    )


# For a call that only its provider can price. The dearest models on sale stay under it, with a full context.
UNPRICED_RESERVATION = 100 * PICO_PER_USD


def cost_rounded_up(count: int, rate: int) -> int:
    """Rounded up. A rate is in picodollars per million."""
    return -(-count * rate // 1_000_000)


class CostBound(NamedTuple):
    fixed_cost: int  # of the input, and of whatever no limit shortens
    output_rate: int = 0
    output_limit: int = 0
    lowest_limit: int = 0  # below which an answer is of no use
    highest_limit: int = 0  # that the gateway may ask for in the client's place

    @property
    def amount(self) -> int:
        return self.amount_for(self.output_limit)

    @property
    def least_amount(self) -> int:
        return self.amount_for(self.lowest_limit)

    def amount_for(self, output_tokens: int) -> int:
        return self.fixed_cost + cost_rounded_up(output_tokens, self.output_rate)

    def limit_within(self, room: int) -> int:
        """For a `room` between the least amount and the whole."""
        return min((room - self.fixed_cost) * 1_000_000 // self.output_rate, self.highest_limit)
