"""A cost, with the arithmetic behind it."""

from typing import Literal

from msgspec import Struct

from counterfoil.usage import Bucket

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
