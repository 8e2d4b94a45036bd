"""Money is an integer count of picodollars (10⁻¹² USD). Floats appear only on the way out, in JSON."""

from decimal import Decimal

PICO_PER_USD = 10**12
MAX_AMOUNT = 2**63 - 1  # what a database integer holds: about 9.2 million USD


def from_usd(usd: Decimal) -> int:
    return round(usd * PICO_PER_USD)


def to_usd(amount: int | None) -> float | None:
    return None if amount is None else amount / PICO_PER_USD
