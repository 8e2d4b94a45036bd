"""Takes a loaded config into use, and audits how it differs from the one before."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any
from urllib.parse import urlsplit

from counterfoil.access.install_secret import InstallSecret
from counterfoil.config import Config
from counterfoil.config.changes import fields_of, leaves
from counterfoil.config.checks import is_http_url
from counterfoil.records.masking import HIDDEN
from counterfoil.services.changes import Withheld, differences
from counterfoil.services.desk import Desk
from counterfoil.store.settings import pin, read_layers, write_layer

_SECTION = "config"
# Any other text is withheld, so a setting that is added later is safe without a thought.
_OF_SMART_ROUTING = frozenset({"tier", "judge.model", "judge.modes", "judge.complexity_between"})
_PLAIN_TEXT = _OF_SMART_ROUTING | frozenset(
    {"provider", "model", "protocols", "auth", "trusted_proxies", "publish_folder", "engine", "allow_archive_hosts"}
    | {"kind", "auth_header", "price_as"}
)
_NAMED_BY_THE_OPERATOR = ("headers", "query", "env")


def take_up(desk: Desk, config: Config, secret: InstallSecret) -> None:
    loaded = _outline(desk, config, secret)
    with desk.locked() as connection:
        previous = read_layers(connection, _SECTION).file or _outline(desk, Config(), secret)
        pin(connection, config.pinned)
        write_layer(connection, _SECTION, "file", loaded)
        changes = differences(_compared(previous), _compared(loaded))
        if changes or desk.scribe.visit:  # a request has its row in any case
            desk.audit(connection, "config", "load", None, changes=changes)


def _outline(desk: Desk, config: Config, secret: InstallSecret) -> dict[str, list[Any]]:
    """Each setting with what may be shown of it, and a keyed hash that tells when the rest of it changes."""
    pool = [route for route in config.routes if route.auto_eligible]
    sections = {
        "providers": {
            provider.name: fields_of(provider) | {"name": None, "other_secrets": None} for provider in config.providers
        },
        "models": {
            route.pattern: {
                str(place): vars(target) | {"provider": target.provider.name}
                for place, target in enumerate(route.targets, 1)
            }
            for route in reversed(config.routes)
        },
        "mcp_servers": {server.name: vars(server) | {"name": None, "secrets": None} for server in config.mcp_servers},
        "smart_routing_pool": {route.pattern: {"tier": route.quality_tier} for route in pool},
        **config.pinned,
    }
    others = {
        name: value
        for name, value in vars(config).items()
        if name not in ("routes", "pinned", "file", "text", "upstream")
    }
    # When this changes, so does every hash. The row then shows why.
    outline: dict[str, list[Any]] = {"install_secret": [HIDDEN, secret.fingerprint("")]}
    scrubbed = desk.scribe.gate.scrubbed
    for path, value in leaves(others | sections):
        if isinstance(value, int | float | Decimal):
            outline[scrubbed(".".join(path))] = [float(value) if isinstance(value, Decimal) else value]
        else:
            text = ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)
            is_plain = path[-1] in _PLAIN_TEXT and not (len(path) > 3 and path[-2] in _NAMED_BY_THE_OPERATOR)
            shown = scrubbed(text if is_plain else _host_of(text) if is_http_url(text) else HIDDEN)
            outline[scrubbed(".".join(path))] = [shown] if shown == text else [shown, secret.fingerprint(text)]
    return outline


def _host_of(url: str) -> str:
    """A path or a query is often a password."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}/{HIDDEN}"


def _compared(outline: Mapping[str, list[Any]]) -> dict[str, object]:
    return {name: Withheld(rest, shown) if rest else shown for name, (shown, *rest) in outline.items()}
