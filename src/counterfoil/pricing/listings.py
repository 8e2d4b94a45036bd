"""Combines the price list that genai-prices bundles with an installed one. Where both have a model, the newer wins."""

from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType

from genai_prices import __version__ as bundled_version
from genai_prices.data import providers as bundled_providers
from genai_prices.types import ModelInfo
from genai_prices.types import Provider as ListedProvider

from counterfoil.pricing.price_list import PriceList, model_ids

BUNDLED_NAME = f"genai-prices {bundled_version}"
# The package does not state its own release date.
RELEASE_DATES = MappingProxyType({"0.4.0": "2026-12-16", "0.4.1": "2026-12-22", "0.4.2": "2026-12-28"})
BUNDLED_DATE = RELEASE_DATES.get(bundled_version)


class Listings:
    """The providers and models of both lists. Raises `ValueError` if the installed list cannot be used."""

    def __init__(self, installed: PriceList | None = None) -> None:
        self.providers: list[ListedProvider] = bundled_providers
        self._names: dict[int, str] = {}  # by the identity of a model
        if installed:
            providers = installed.parse()
            self._names = {id(model): installed.name for provider in providers for model in provider.models}
            # After an upgrade, only size tells which is newer: lists gain models and hardly ever lose one.
            is_newer = installed.bundled_version == bundled_version or _size(providers) > _size(bundled_providers)
            self.providers = _merge(providers, bundled_providers) if is_newer else _merge(bundled_providers, providers)

    def list_name(self, model: ModelInfo) -> str:
        """Return the name of the list that a model comes from."""
        return self._names.get(id(model), BUNDLED_NAME)


def is_outdated(providers: Sequence[ListedProvider]) -> bool:
    """Tell whether these are an earlier edition of the bundled list: most of its models, and no others."""
    models, bundled = model_ids(providers), model_ids(bundled_providers)
    return models < bundled and 2 * len(models) > len(bundled)


def _size(providers: Sequence[ListedProvider]) -> int:
    return len(model_ids(providers))


def _merge(newer: Sequence[ListedProvider], older: Sequence[ListedProvider]) -> list[ListedProvider]:
    merged = {provider.id: provider for provider in older}
    for provider in newer:
        if old := merged.get(provider.id):
            listed = {model.id for model in provider.models}
            provider = replace(
                provider,
                models=provider.models + [model for model in old.models if model.id not in listed],
                model_match=provider.model_match or old.model_match,
                fallback_model_providers=provider.fallback_model_providers or old.fallback_model_providers,
            )
        merged[provider.id] = provider
    return list(merged.values())
