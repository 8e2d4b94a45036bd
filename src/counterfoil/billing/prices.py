"""Reports the rates at which a model's calls would be priced now."""

from datetime import UTC, datetime

from counterfoil.config import Config, Target
from counterfoil.config.providers import new_provider
from counterfoil.core import money
from counterfoil.core.errors import ConfigError
from counterfoil.pricing.configured import SETTINGS
from counterfoil.pricing.cost import BucketRates, Rates
from counterfoil.pricing.listings import BUNDLED_DATE, BUNDLED_NAME
from counterfoil.pricing.price_list import HOW_TO_PRICE, PriceList
from counterfoil.pricing.pricer import Pricer, RateKey
from counterfoil.profiles.providers import OPENROUTER
from counterfoil.routing.router import Router
from counterfoil.wire.jsontext import JsonObject


def describe_prices(model: str, config: Config, installed: PriceList | None) -> list[JsonObject]:
    """Return the model's rates at each of its providers. Raise `ConfigError` if it has a price at none."""
    router = Router(config)
    pricer = Pricer(router.target_at)
    pricer.use_price_list(installed)
    entries = []
    for target in _targets(router, model):
        rates = pricer.find_rates(RateKey(target, target.model or model))
        entry: JsonObject = {
            "provider": target.provider.name or None,
            "source": None,
            "date": None,
            "rates": {},
            "tiers": [],
        }
        if rates:
            other = {name: _price(rate, 1000) for name, rate in rates.other.items()}
            entry |= {
                "source": rates.origin,
                "date": _date(rates, config, installed),
                "rates": _prices(rates.rates) | other,
                "tiers": [{"above_tokens": size, "rates": _prices(tier)} for size, tier in rates.tiers],
            }
        entries.append(entry)
    if not any(entry["source"] for entry in entries):
        providers = " or ".join(f"`{entry['provider']}`" for entry in entries if entry["provider"])
        raise ConfigError(f"`{model}` has no known price{providers and f' at {providers}'}. {HOW_TO_PRICE}")
    return entries


def _targets(router: Router, model: str) -> tuple[Target, ...]:
    """Return the model's providers. If it has none, return a nameless one that has its maker's prices."""
    if route := router.route_for(model):
        return route.targets if route.falls_back else route.targets[:1]
    return (Target(new_provider("", OPENROUTER.origin + OPENROUTER.path if "/" in model else "")),)


def _date(rates: Rates, config: Config, installed: PriceList | None) -> str | None:
    if installed and installed.name in rates.origin:
        return installed.date
    if BUNDLED_NAME in rates.origin:
        return BUNDLED_DATE
    return f"{datetime.fromtimestamp(config.file.stat().st_mtime, UTC):%Y-%m-%d}" if config.file else None


def _prices(rates: BucketRates) -> JsonObject:
    return {bucket: _price(rate, SETTINGS[bucket][1]) for bucket, rate in rates.items()}


def _price(rate: int, per: int) -> JsonObject:
    """Convert picodollars per million units to US dollars for `per` units."""
    return {"usd": money.to_usd((rate * per + 500_000) // 1_000_000), "per": per}
