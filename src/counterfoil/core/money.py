"""Money is an integer count of picodollars (10⁻¹² USD). Floats appear only in JSON output."""

from contextlib import suppress
from decimal import Decimal, InvalidOperation

from counterfoil.core.errors import ConfigError

PICO_PER_USD = 10**12
MAX_AMOUNT = 2**63 - 1  # the largest database integer: about 9.2 million USD
_MAX_USD = 9_000_000


def from_usd(usd: Decimal) -> int:
    return round(usd * PICO_PER_USD)


def parse_usd(usd: str, source: str) -> int:
    """Parse a dollar amount into picodollars. Raise `ConfigError`, which names `source`, if it is invalid."""
    with suppress(InvalidOperation):
        if 0 <= (amount := Decimal(usd)) <= _MAX_USD:
            return from_usd(amount)
    raise ConfigError(f"{source}: must be a number of US dollars from 0 to {_MAX_USD}, such as 2.50")


def format_usd(amount: int) -> str:
    """Format picodollars as dollars without rounding, since a call may cost a millionth of a dollar."""
    whole, fraction = divmod(amount, PICO_PER_USD)
    return f"{whole}.{f'{fraction:012}'.rstrip('0'):0<2}"


def to_usd(amount: int | None) -> float | None:
    return None if amount is None else amount / PICO_PER_USD
