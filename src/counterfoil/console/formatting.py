"""Figures, times, addresses and mistakes as the pages write them."""

import json
import math
import re
from datetime import UTC, datetime
from decimal import Decimal
from urllib.parse import quote, urlencode

from counterfoil.core.errors import HttpError

NOTHING = "\N{EN DASH}"


def link(path: str, /, **params: object) -> str:
    """A user's text goes in a parameter. In the path, `..` would lead elsewhere however it was escaped."""
    query = urlencode({name: value for name, value in params.items() if value not in (None, "")}, errors="replace")
    return quote(path, errors="replace") + (f"?{query}" if query else "")


def usd(amount: float | None) -> str:
    """To the cent from a dollar up, and to three digits below that: a call may cost a millionth of a dollar."""
    if amount is None:
        return "unknown"
    places = 2 if not amount or abs(amount) >= 1 else 2 - math.floor(math.log10(abs(amount)))
    return _dollars(f"{abs(amount):,.{places}f}", is_negative=amount < 0)


def exact_usd(amount: float | None) -> str:
    return "unknown" if amount is None else _dollars(f"{Decimal(repr(abs(amount))):,f}", is_negative=amount < 0)


def _dollars(digits: str, *, is_negative: bool) -> str:
    whole, _, fraction = digits.partition(".")
    return f"{'-' * is_negative}${whole}.{fraction.rstrip('0'):0<2}"


def number(value: float | None) -> str:
    return NOTHING if value is None else f"{value:,.0f}"


def compact(value: float | None) -> str:
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "K")):
        if value and value >= max(size * 0.9995, 10_000):
            return f"{value / size:.3g}{letter}"
    return number(value)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def duration(ms: float | None) -> str:
    if ms is None:
        return NOTHING
    if ms < 59_950:
        return f"{ms:.0f} ms" if ms < 999.5 else f"{ms / 1000:.1f} s"
    minutes, seconds = divmod(round(ms / 1000), 60)
    return f"{minutes} min {seconds} s" if minutes < 60 else f"{minutes // 60} h {minutes % 60} min"


def size(count: int) -> str:
    unit = min(int(math.log10(count or 1)) // 3, 3)
    return f"{count / 1000**unit:.{1 if unit else 0}f} {('B', 'KB', 'MB', 'GB')[unit]}"


def moment(value: float | str) -> datetime:
    """From seconds since 1970, or ISO text."""
    return datetime.fromisoformat(value) if isinstance(value, str) else datetime.fromtimestamp(value, UTC)


def pretty(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def predicate(kind: str, complaint: str) -> str:
    """One of pydantic's complaints, to follow the name of the field."""
    match kind:
        case "missing":
            return "is needed"
        case "decimal_parsing" | "float_parsing" | "finite_number":
            return "must be a number"
        case "int_parsing" | "int_type":
            return "must be a whole number"
    return re.sub(r"^\w+ should ", "must ", complaint.removeprefix("Value error, "))


def said_of_field(error: HttpError) -> str | None:
    """The rest of a message that starts with its field's name in the API, for a form to put its label in front."""
    name, _, rest = error.message.partition(" ")
    return rest if name.strip("`:") == error.param else None


FILTERS = (said_of_field, usd, exact_usd, number, compact, counted, duration, size, moment, pretty)
