"""Prices a usage by the provider's reported cost, else by the operator's prices, else by list prices."""

import time
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import cached_property, lru_cache
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

from counterfoil.config import Prices, Provider, Target
from counterfoil.core import money
from counterfoil.core.usage import Bucket, SideUsage, Usage
from counterfoil.pricing.cost import UNKNOWN, BucketRates, Cost, Rates, rate_from_usd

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
    is_discounted: bool = True  # whether the provider's discount, if any, applies


class Pricer:
    """Finds the rates of a model at a provider, and computes the cost of a usage."""

    def __init__(self, find_target: Callable[[Provider, str], Target]) -> None:
        """Take a function that finds the operator's entry for a model that a provider used on its own."""
        self._find_target = find_target
        self._rates_in_minute = lru_cache(_CACHE_SIZE)(self._build_rates)

    def find_rates(self, rate_key: RateKey) -> Rates | None:
        """Return the rates that apply now, or None if the model has no price."""
        # Some list prices change with the date or the time of day.
        return self._rates_in_minute(rate_key, int(time.time()) // 60)

    def find_context_window(self, target: Target, model: str) -> int | None:
        """Return the model's context window as the price list gives it, or None."""
        return self._catalog.find_context_window(target, model)

    def cost(
        self,
        rate_key: RateKey,
        usage: Usage,
        side_usage: Sequence[SideUsage] = (),
        *,
        reported: int | None = None,
        estimated: bool = False,
    ) -> Cost:
        """Return the cost of a usage. `reported` is the provider's own figure, in picodollars."""
        rates = self.find_rates(rate_key)
        savings = None if rates is None else rates.cache_savings(usage)
        if reported is not None and not rate_key.target.provider.is_free:
            return Cost(reported, "reported", cache_savings=savings)
        if rates is None or (lines := rates.lines(usage)) is None:
            return UNKNOWN
        for side in side_usage:
            side_rates = rates
            if side.model:
                side_target = self._find_target(rate_key.target.provider, side.model)
                own_rates = self.find_rates(RateKey(side_target, side.model))
                estimated |= own_rates is None
                side_rates = own_rates or rates
            if (side_lines := side_rates.lines(side.usage, side.kind)) is None:
                return UNKNOWN
            lines += side_lines
        amount = sum([line.amount for line in lines])
        if amount > money.MAX_AMOUNT:
            return UNKNOWN
        return Cost(amount, "estimated" if estimated else "computed", rates.origin, tuple(lines), savings)

    @cached_property
    def _catalog(self) -> "Catalog":
        """The price list. It is loaded on first use, since loading takes a third of a sidecar's start."""
        from counterfoil.pricing.catalog import Catalog

        return Catalog()

    def _build_rates(self, rate_key: RateKey, minute: int) -> Rates | None:
        provider = rate_key.target.provider
        if provider.is_free:
            return Rates("free", dict.fromkeys(_FREE_RATES, 0))
        rates = self._undiscounted(rate_key, minute)
        if rates and provider.discount_percent and rate_key.is_discounted:
            return rates.discounted(provider.discount_percent)
        return rates

    def _undiscounted(self, rate_key: RateKey, minute: int) -> Rates | None:
        target, when = rate_key.target, datetime.fromtimestamp(minute * 60, UTC)
        models = filter(None, (rate_key.served_model, rate_key.model))
        listed = self._catalog.find_rates(target, models, when, rate_key.service_tier, rate_key.speed)
        own, long_context = _configured_rates(target.prices), target.long_context
        tiers = ((long_context.above_tokens, _configured_rates(long_context)),) if long_context else ()
        if not own and not tiers:
            return listed
        if listed is None:
            return Rates("config", own, tiers)
        if "input" in own and "output" in own:
            # Token prices come from one source, or a discount on input could make cache reads cost more than input.
            fees: BucketRates = {"web_search": listed.rates["web_search"]} if "web_search" in listed.rates else {}
            return Rates("config", fees | own, tiers)
        listed_tiers = [
            (size, {bucket: rate for bucket, rate in tier.items() if bucket not in own}) for size, tier in listed.tiers
        ]
        return Rates(f"config, then {listed.origin}", listed.rates | own, tiers or tuple(listed_tiers))


def _configured_rates(prices: Prices) -> BucketRates:
    return {
        bucket: rate_from_usd(usd, per)
        for setting, (bucket, per) in _SETTINGS.items()
        if (usd := getattr(prices, setting)) is not None
    }
