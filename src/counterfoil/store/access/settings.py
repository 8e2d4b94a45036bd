"""Stores settings: the live sections of the config, workspaces' SDK policies and members' tracing destinations."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import msgspec
from sqlalchemy import Connection, bindparam, delete, insert, select

from counterfoil.config import LoggingSettings
from counterfoil.config.runtime import LIVE_SECTIONS, RUNTIME_SECTIONS, RuntimeSettings
from counterfoil.pricing.price_list import PriceList
from counterfoil.records.sdk import Policy
from counterfoil.store.access.schema import settings

Source = Literal["api", "file"]

_LAYERS = select(settings.c.source, settings.c.chosen).where(settings.c.section == bindparam("section"))

_TRACING_PREFIX = "tracing:"
_KEY_CHANGES_KEPT = 256  # a node that has missed more reloads every key


@dataclass(frozen=True)
class SettingsLayers:
    """One section's settings from the API and from the config file. The file takes precedence."""

    api: Mapping[str, Any]
    file: Mapping[str, Any]

    @property
    def merged(self) -> dict[str, Any]:
        return {**self.api, **self.file}


def read_layers(connection: Connection, section: str) -> SettingsLayers:
    found = dict(connection.execute(_LAYERS, {"section": section}).all())
    return SettingsLayers(found.get("api", {}), found.get("file", {}))


def write_layer(connection: Connection, section: str, source: Source, chosen: Mapping[str, object]) -> None:
    connection.execute(delete(settings).where(settings.c.section == section, settings.c.source == source))
    connection.execute(insert(settings).values(section=section, source=source, chosen=chosen))


def pin(connection: Connection, from_file: Mapping[str, Mapping[str, object]]) -> None:
    """Store the config file's settings, so that commands use the same ones as the server."""
    for section in LIVE_SECTIONS:
        write_layer(connection, section, "file", from_file.get(section, {}))


def read_logging(connection: Connection) -> LoggingSettings:
    return LoggingSettings.of(read_layers(connection, "logging").merged)


def read_runtime_settings(connection: Connection) -> RuntimeSettings:
    return RuntimeSettings.of({section: read_layers(connection, section).merged for section in RUNTIME_SECTIONS})


def read_policy(connection: Connection, workspace_id: int) -> Policy:
    return msgspec.convert(read_layers(connection, f"policy:{workspace_id}").api, Policy)


def write_policy(connection: Connection, workspace_id: int, policy: Policy) -> None:
    write_layer(connection, f"policy:{workspace_id}", "api", msgspec.structs.asdict(policy))


def read_link_nonce(connection: Connection) -> str | None:
    return read_layers(connection, "first_link").file.get("nonce")


def write_link_nonce(connection: Connection, nonce: str | None) -> None:
    write_layer(connection, "first_link", "file", {"nonce": nonce})


def read_gateway_url(connection: Connection) -> str | None:
    """Return the URL at which the server last listened, for a worker on the same machine."""
    return read_layers(connection, "gateway").file.get("url")


def write_gateway_url(connection: Connection, url: str) -> None:
    write_layer(connection, "gateway", "file", {"url": url})


class KeyChanges(msgspec.Struct, frozen=True):
    """How many changes to keys there have been, and the ids of the keys in the latest ones, oldest first."""

    count: int = 0
    key_ids: tuple[int, ...] = ()

    def since(self, count: int) -> tuple[int, ...] | None:
        """Return the ids of the keys that changed after the first `count` changes, or None if some are forgotten."""
        start = len(self.key_ids) - (self.count - count)
        return self.key_ids[start:] if 0 <= start <= len(self.key_ids) else None


def read_key_changes(connection: Connection) -> KeyChanges:
    return msgspec.convert(read_layers(connection, "key_changes").file, KeyChanges)


def note_key_change(connection: Connection, key_id: int) -> None:
    """Tell the nodes which key to reload. The transaction must hold the lock on the access tables."""
    before = read_key_changes(connection)
    after = KeyChanges(before.count + 1, (*before.key_ids, key_id)[-_KEY_CHANGES_KEPT:])
    write_layer(connection, "key_changes", "file", msgspec.to_builtins(after))


def read_price_list(connection: Connection, known: PriceList | None = None) -> PriceList | None:
    """Return the installed price list, or None. It is large, so `known` is returned if it is still that one."""
    summary = read_layers(connection, "price_list_summary").api
    if not summary or (known and summary["installed_us"] == known.installed_us):
        return known
    return msgspec.json.decode(read_layers(connection, "price_list").api["json"], type=PriceList)


def write_price_list(connection: Connection, price_list: PriceList) -> None:
    write_layer(connection, "price_list", "api", {"json": msgspec.json.encode(price_list).decode()})
    write_layer(connection, "price_list_summary", "api", {"installed_us": price_list.installed_us})


class MemberTracing(msgspec.Struct, frozen=True):
    """A member's own Langfuse destination. The secret key is encrypted."""

    host: str
    public_key: str
    sealed_secret_key: bytes
    enabled: bool


def read_tracing(connection: Connection) -> dict[int, MemberTracing]:
    """Return the tracing destinations, by member id."""
    query = select(settings.c.section, settings.c.chosen).where(settings.c.section.startswith(_TRACING_PREFIX))
    rows = connection.execute(query)
    return {int(name.removeprefix(_TRACING_PREFIX)): msgspec.convert(chosen, MemberTracing) for name, chosen in rows}


def write_tracing(connection: Connection, member_id: int, chosen: MemberTracing | None) -> None:
    if chosen is None:
        connection.execute(delete(settings).where(settings.c.section == f"{_TRACING_PREFIX}{member_id}"))
    else:
        write_layer(connection, f"{_TRACING_PREFIX}{member_id}", "api", msgspec.to_builtins(chosen))
