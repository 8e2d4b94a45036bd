"""The cost of a call, and the maximum cost that is reserved before it is sent. Amounts are in picodollars."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from msgspec import Struct

from counterfoil.core.money import MAX_AMOUNT, PICO_PER_USD
from counterfoil.core.usage import Bucket, known_sum

CostSource = Literal["reported", "computed", "estimated", "unknown"]

# Reserved for a call that only its provider can price. The most expensive models stay under it, with a full context.
UNPRICED_RESERVATION = 100 * PICO_PER_USD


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

    @property
    def amount(self) -> int:
        return self.amount_for(self.output_limit)

    @property
    def least_amount(self) -> int:
        return self.amount_for(self.lowest_limit)

    def amount_for(self, output_tokens: int) -> int:
        return self.fixed_cost + cost_rounded_up(output_tokens, self.output_rate)

    def limit_within(self, room: int) -> int:
        """Return the highest output limit whose cost fits in `room`, which lies between `least_amount` and `amount`."""
        return min((room - self.fixed_cost) * 1_000_000 // self.output_rate, self.highest_limit)
