"""Puts a cost on a usage: the provider's own figure, else the operator's prices, else list prices."""

import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from counterfoil.config import Prices, Provider, Target
from counterfoil.core import money
from counterfoil.core.usage import Bucket, SideUsage, Usage
from counterfoil.pricing.cost import UNKNOWN, Cost
from counterfoil.pricing.rates import BucketRates, Rates, rate_from_usd

if TYPE_CHECKING:
    from counterfoil.pricing.catalog import Catalog

_SETTINGS: MappingProxyType[str, tuple[Bucket, int]] = MappingProxyType(
    {
        "input_cost_per_1m": ("input", 1_000_000),
        "output_cost_per_1m": ("output", 1_000_000),
        "cached_read_cost_per_1m": ("cache_read", 1_000_000),
        "cached_write_cost_per_1m": ("cache_write", 1_000_000),
        "cached_write_1h_cost_per_1m": ("cache_write_1h", 1_000_000),
        "audio_input_cost_per_1m": ("audio_input", 1_000_000),
        "audio_output_cost_per_1m": ("audio_output", 1_000_000),
        "image_input_cost_per_1m": ("image_input", 1_000_000),
        "image_output_cost_per_1m": ("image_output", 1_000_000),
        "web_search_cost_per_1k": ("web_search", 1_000),
        "cost_per_image": ("image", 1),
    }
)
_CACHE_SIZE = 1024
_FREE_RATES: tuple[Bucket, ...] = ("input", "output", "web_search", "image")


class RateKey(NamedTuple):
    """Everything that decides which rates apply."""

    target: Target
    model: str
    served_model: str = ""
    service_tier: str = ""
    speed: str = ""
    is_discounted: bool = True  # if its provider gives a discount


class Pricer:
    def __init__(self, find_target: Callable[[Provider, str], Target]) -> None:
        """`find_target` gives the operator's entry for a model that a provider brought in by itself."""
        self._find_target = find_target
        self._sheet_in_minute = lru_cache(_CACHE_SIZE)(self._build_sheet)

    def find_rates(self, rate_key: RateKey) -> Rates | None:
        # Some list prices change with the date or the time of day.
        return self._sheet_in_minute(rate_key, int(time.time()) // 60)

    def cost(
        self,
        rate_key: RateKey,
        usage: Usage,
        side_usage: Sequence[SideUsage] = (),
        *,
        reported: int | None = None,
        estimated: bool = False,
    ) -> Cost:
        sheet = self.find_rates(rate_key)
        savings = None if sheet is None else sheet.cache_savings(usage)
        if reported is not None and not rate_key.target.provider.is_free:
            return Cost(reported, "reported", cache_savings=savings)
        if sheet is None or (lines := sheet.lines(usage)) is None:
            return UNKNOWN
        for side in side_usage:
            side_sheet = sheet
            if side.model:
                own_sheet = self.find_rates(
                    RateKey(self._find_target(rate_key.target.provider, side.model), side.model)
                )
                estimated |= own_sheet is None
                side_sheet = own_sheet or sheet
            if (side_lines := side_sheet.lines(side.usage, side.kind)) is None:
                return UNKNOWN
            lines += side_lines
        amount = sum([line.amount for line in lines])
        if amount > money.MAX_AMOUNT:
            return UNKNOWN
        return Cost(amount, "estimated" if estimated else "computed", sheet.origin, tuple(lines), savings)

    @cached_property
    def _catalog(self) -> "Catalog":
        """Loading it is a third of a sidecar's start, so that waits for the first call."""
        from counterfoil.pricing.catalog import Catalog

        return Catalog()

    def _build_sheet(self, rate_key: RateKey, minute: int) -> Rates | None:
        provider = rate_key.target.provider
        if provider.is_free:
            return Rates("free", dict.fromkeys(_FREE_RATES, 0))
        sheet = self._undiscounted(rate_key, minute)
        if sheet and provider.discount_percent and rate_key.is_discounted:
            return sheet.less(provider.discount_percent)
        return sheet

    def _undiscounted(self, rate_key: RateKey, minute: int) -> Rates | None:
        target, when = rate_key.target, datetime.fromtimestamp(minute * 60, UTC)
        models = filter(None, (rate_key.served_model, rate_key.model))
        listed = self._catalog.find_rates(target, models, when, rate_key.service_tier, rate_key.speed)
        own = _rates(target.prices)
        cliffs = ((target.long_context.above_tokens, _rates(target.long_context)),) if target.long_context else ()
        if not own and not cliffs:
            return listed
        if listed is None:
            return Rates("config", own, cliffs)
        if "input" in own and "output" in own:
            # Token prices come from one source, or a discount on input could make cache reads the dearer kind.
            fees: BucketRates = {"web_search": listed.rates["web_search"]} if "web_search" in listed.rates else {}
            return Rates("config", fees | own, cliffs)
        listed_cliffs = [
            (size, {bucket: rate for bucket, rate in rates.items() if bucket not in own})
            for size, rates in listed.cliffs
        ]
        return Rates(f"config, then {listed.origin}", listed.rates | own, cliffs or tuple(listed_cliffs))


def _rates(prices: Prices) -> BucketRates:
    return {
        bucket: rate_from_usd(usd, per)
        for setting, (bucket, per) in _SETTINGS.items()
        if (usd := getattr(prices, setting)) is not None
    }
