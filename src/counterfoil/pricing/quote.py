"""The most that a call can cost, known before it leaves."""

from typing import NamedTuple

from counterfoil.money import PICO_PER_USD

# For a call that only its provider can price. The dearest models on sale stay under it, with a full context.
UNPRICED_HOLD = 100 * PICO_PER_USD


def cost_of(count: int, rate: int) -> int:
    """Rounded up. A rate is in picodollars per million."""
    return -(-count * rate // 1_000_000)


class Quote(NamedTuple):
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
        return self.fixed_cost + cost_of(output_tokens, self.output_rate)

    def limit_within(self, room: int) -> int:
        """For a `room` between the least amount and the whole."""
        return min((room - self.fixed_cost) * 1_000_000 // self.output_rate, self.highest_limit)
