"""Money is an integer count of picodollars (10⁻¹² USD). Floats appear only on the way out, in JSON."""

from decimal import Decimal

PICO_PER_USD = 10**12
MAX_AMOUNT = 2**63 - 1  # what a database integer holds: about 9.2 million USD


def from_usd(usd: Decimal) -> int:
    return round(usd * PICO_PER_USD)


def digits(amount: int) -> str:
    """In dollars, with every digit that it has: a call may cost a millionth of a dollar."""
    whole, fraction = divmod(amount, PICO_PER_USD)
    return f"{whole}.{f'{fraction:012}'.rstrip('0'):0<2}"


def to_usd(amount: int | None) -> float | None:
    return None if amount is None else amount / PICO_PER_USD
