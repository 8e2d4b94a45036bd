"""Which server and key a client uses."""

import os
from typing import Any

from counterfoil_sdk.connections import Endpoint
from counterfoil_sdk.settings import DEFAULT_URL, parse_setting, refuse_plain_http

_URL_VARIABLES = ("SANDBOX_GATEWAY_URL", "COUNTERFOIL_URL", "COUNTERFOIL_BACKEND_URL")
_KEY_VARIABLES = ("SANDBOX_API_KEY", "COUNTERFOIL_API_KEY")


def endpoint_of(base_url: str | None, api_key: str | None, allow_insecure: bool | None) -> Endpoint:
    """Raises ValueError, naming the argument or the variable that is wrong."""
    url = _first("backend_url", {"base_url": base_url}, *_URL_VARIABLES) or DEFAULT_URL
    if (key := _first("api_key", {"api_key": api_key}, *_KEY_VARIABLES)) is None:
        raise ValueError(f"there is no API key: pass api_key, or set {' or '.join(_KEY_VARIABLES)}")
    refuse_plain_http(url, _first("allow_insecure", {"allow_insecure": allow_insecure}, "COUNTERFOIL_ALLOW_INSECURE"))
    return Endpoint(url, key)


def _first(setting: str, argument: dict[str, object], *variables: str) -> Any:
    for source, value in (argument | {name: os.environ.get(name) or None for name in variables}).items():
        if value is not None:
            try:
                return parse_setting(setting, value)
            except ValueError as error:
                raise ValueError(f"{source}: {error}") from None
    return None
