"""The settings that apply to calls without a restart. The API can change those that the file does not set."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Any, get_type_hints

from msgspec import Meta, Struct

from counterfoil.config.logging_settings import LoggingSettings
from counterfoil.config.smart_routing import SmartRouting
from counterfoil.config.toml import from_dotted
from counterfoil.config.web_search import WebSearch

_Seconds = Annotated[float, Meta(ge=0, le=3600, description="a number of seconds from 0 to 3600")]


class Resilience(Struct, frozen=True):
    """The settings for retries and circuit breakers."""

    max_retries: Annotated[int, Meta(ge=0, le=10, description="a whole number from 0 to 10")] = 3
    backoff_seconds: _Seconds = 0.25
    max_wait_seconds: _Seconds = 10
    breaker_failures: Annotated[int, Meta(ge=0, le=10**6, description="a whole number, or 0 for no breaker")] = 5
    breaker_seconds: _Seconds = 60


class RuntimeSettings(Struct, frozen=True):
    """The settings that steer calls. Each field is a table of the file and a route under /api/config/server."""

    resilience: Resilience = Resilience()
    web_search: WebSearch = WebSearch()
    smart_routing: SmartRouting = SmartRouting()

    @classmethod
    def of(cls, sections: Mapping[str, Mapping[str, Any]]) -> "RuntimeSettings":
        shapes = RUNTIME_SECTIONS.items()
        tables: dict[str, Any] = {name: from_dotted(sections.get(name, {}), shape) for name, shape in shapes}
        return cls(**tables)


RUNTIME_SECTIONS: Mapping[str, type[Struct]] = MappingProxyType(get_type_hints(RuntimeSettings))
LIVE_SECTIONS: Mapping[str, type[Struct]] = MappingProxyType({"logging": LoggingSettings, **RUNTIME_SECTIONS})
