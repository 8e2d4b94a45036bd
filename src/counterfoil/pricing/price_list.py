"""A price list that the operator has installed, in genai-prices' published format, to use beside the bundled one."""

import re
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from msgspec import Raw, Struct

from counterfoil.core.clock import to_datetime

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo
    from genai_prices.types import Provider as ListedProvider

HOW_TO_PRICE = (
    "An admin can install a newer price list with `counterfoil prices update`, or set `input_cost_per_1m` and "
    "`output_cost_per_1m` for the model in counterfoil.toml, to 0 if it is free."
)
_HIGHEST_PRICE = 9_000  # US dollars for any unit. A fee above it does not fit in a 64-bit rate
_MAX_QUOTED = 100  # characters of a name in an error


class PriceList(Struct, frozen=True, kw_only=True):
    """An installed price list, as it is stored. The published format has no version or date of its own."""

    version: Literal[1]
    source: str  # the name of its file or host
    sha256: str  # of the file as it was given
    installed_us: int
    bundled_version: str  # of genai-prices, when this list was installed
    providers: Raw = Raw(b"[]")

    @property
    def date(self) -> str:
        return f"{to_datetime(self.installed_us):%Y-%m-%d}"

    @property
    def name(self) -> str:
        """How the rows that it has priced refer to it."""
        return f"price list {self.sha256[:8]} of {self.date}"

    def parse(self) -> "list[ListedProvider]":
        """Return its providers and their models. Raise `ValueError` if they cannot be used."""
        from genai_prices.types import _providers_from_raw

        entries = msgspec.json.decode(self.providers)
        try:
            providers = _providers_from_raw(entries)
        except ValueError as error:
            raise ValueError(_first_problem(error, entries)) from None
        _check_patterns(entries)
        _check_prices(providers)
        return providers


def extract_providers(text: str) -> Raw:
    """Return the providers of a published list, in its version 2 or 3. Raise `ValueError` for anything else."""
    document = msgspec.json.decode(text)
    providers = document.get("providers") if isinstance(document, dict) else document
    if not isinstance(providers, list) or not all(isinstance(provider, dict) for provider in providers):
        raise ValueError("it must be an array of providers, or an object with one in `providers`")
    # Extractors tell genai-prices how to read usage, which the gateway does itself.
    return Raw(msgspec.json.encode([provider | {"extractors": None} for provider in providers]))


def model_ids(providers: "Sequence[ListedProvider]") -> set[tuple[str, str]]:
    return {(provider.id, model.id) for provider in providers for model in provider.models}


def _first_problem(error: ValueError, entries: list[dict[str, Any]]) -> str:
    from pydantic import ValidationError

    if not isinstance(error, ValidationError):
        return str(error)
    problem = error.errors()[0]
    location = [part for part in problem["loc"] if isinstance(part, int) or (part.islower() and part.isidentifier())]
    if location and isinstance(location[0], int):
        location[0] = str(entries[location[0]].get("id", location[0]))[:_MAX_QUOTED]
    return f"{'.'.join(map(str, location)) or 'prices'}: {problem['msg']}"


def _check_patterns(value: object) -> None:
    """Compile every regular expression now, since a bad one would otherwise fail calls."""
    for key, each in value.items() if isinstance(value, dict) else enumerate(value if isinstance(value, list) else ()):
        if key in ("regex", "api_pattern") and isinstance(each, str):
            try:
                re.compile(each)
            except (re.error, OverflowError) as error:
                raise ValueError(f"`{each[:_MAX_QUOTED]}` is not a regular expression: {error}") from None
        elif isinstance(each, dict | list):
            _check_patterns(each)


def _check_prices(providers: "Sequence[ListedProvider]") -> None:
    if not model_ids(providers):
        raise ValueError("it lists no model")
    for provider in providers:
        for model in provider.models:
            if model.prices == [] or not all(0 <= price <= _HIGHEST_PRICE for price in _all_prices(model)):
                name = f"{provider.id}/{model.id}"[:_MAX_QUOTED]
                raise ValueError(f"{name}: must have `prices`, each from 0 to {_HIGHEST_PRICE}")


def _all_prices(model: "ModelInfo") -> Iterator[Decimal]:
    tables = [each.prices for each in model.prices] if isinstance(model.prices, list) else [model.prices]
    for table in (*tables, *(variant.prices for variant in model.price_variants or ())):
        for price in vars(table).values():
            if isinstance(price, Decimal):
                yield price
            elif price is not None:
                yield from (price.base, *(tier.price for tier in price.tiers))
