"""Reads and checks the operator's settings. Start with `load_config` in load.py, and `Config` in types.py."""

from counterfoil.config.load import load_config
from counterfoil.config.runtime import LoggingSettings
from counterfoil.config.types import (
    Config,
    ModelRoute,
    Prices,
    PriceVariant,
    Provider,
    SecuritySettings,
    Target,
    Timeouts,
)

__all__ = [
    "Config",
    "LoggingSettings",
    "ModelRoute",
    "PriceVariant",
    "Prices",
    "Provider",
    "SecuritySettings",
    "Target",
    "Timeouts",
    "load_config",
]
