"""The `[web_search]` settings."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Annotated, Literal

from msgspec import Meta, Struct

from counterfoil.config.checks import key_from
from counterfoil.config.toml import Switch

BackendName = Literal["searxng", "ollama"]

_KEY_VARIABLES: Mapping[BackendName, str] = MappingProxyType({"searxng": "SEARXNG_API_KEY", "ollama": "OLLAMA_API_KEY"})


class WebSearch(Struct, frozen=True):
    """The search backend that the gateway uses for providers that do not search, and its limits."""

    enabled: Switch = False
    provider: Annotated[BackendName, Meta(description='"searxng" or "ollama"')] = "searxng"
    url: Annotated[
        str,
        Meta(
            pattern=r"(?a)\A(https?://[\w.:\[\]-]+(/[\w.~%/-]*)?)?\Z",
            max_length=2000,
            description='an http or https URL with no password or query, such as "http://127.0.0.1:8888"',
        ),
    ] = ""
    timeout_seconds: Annotated[float, Meta(gt=0, le=300, description="a number of seconds, above 0 and up to 300")] = 30
    max_results: Annotated[int, Meta(ge=1, le=50, description="a whole number from 1 to 50")] = 10
    max_uses: Annotated[int, Meta(ge=1, le=50, description="a whole number from 1 to 50")] = 8


def search_keys(env: Mapping[str, str]) -> dict[BackendName, str | None]:
    """Return each backend's key. The variables' names are fixed, so that the API cannot name another secret."""
    return {backend: key_from(env, variable) for backend, variable in _KEY_VARIABLES.items()}
