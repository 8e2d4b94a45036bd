"""Reads counterfoil.toml."""

import ipaddress
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from msgspec import Meta, Struct

from counterfoil.config.checks import is_http_url
from counterfoil.config.mcp import read_mcp_servers
from counterfoil.config.models import read_routes
from counterfoil.config.providers import read_providers
from counterfoil.config.runs import read_runs
from counterfoil.config.runtime import LIVE_SECTIONS
from counterfoil.config.smart_routing import SmartRouting, check_smart_routing
from counterfoil.config.toml import Seconds, SettingError, Text, parse, read_changes, read_table, suggest
from counterfoil.config.types import (
    Config,
    LedgerSettings,
    ModelRoute,
    SecuritySettings,
    Target,
    Timeouts,
    TracingSettings,
)
from counterfoil.core.errors import ConfigError
from counterfoil.core.files import resolve_path

Implied = Callable[[Mapping[str, str]], Config]
_Url = Annotated[str, Meta(description="a URL in quotes")]
_UrlVariable = Annotated[str, Meta(description="the name of the environment variable that holds the URL")]

_SECTIONS = (
    *("providers", "models", "mcp_servers", *LIVE_SECTIONS),
    *("timeouts", "security", "budgets", "ledger", "tracing", "runs"),
)


class _BudgetsTable(Struct):
    webhook_url: _Url = ""
    webhook_url_env: _UrlVariable = ""


class _LedgerTable(Struct):
    publish_folder: Annotated[Text, Meta(description="the path of a folder, in quotes")] = ""
    publish_url: _Url = ""
    publish_url_env: _UrlVariable = ""
    publish_seconds: Seconds = LedgerSettings.publish_seconds


def read_config_file(path: Path, env: Mapping[str, str], implied: Implied, unread: Collection[str] = ()) -> Config:
    """The file's config. Where it declares no providers, those of `implied` serve."""
    try:
        document = parse(text := path.read_text(encoding="utf-8-sig"))
        wanted = {name: table for name, table in document.items() if name not in unread}
        return replace(_read(wanted, path.parent, env, implied), file=path.absolute(), text=text)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8. Save it as UTF-8") from None
    except RecursionError:
        raise ConfigError(f"{path}: is nested too deeply") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _read(document: dict[str, Any], folder: Path, env: Mapping[str, str], implied: Implied) -> Config:
    for section in document:
        if section not in _SECTIONS:
            raise SettingError((section,), f"unknown section. {suggest(section, _SECTIONS)}")
    declared = read_providers(document.get("providers", {}), folder.absolute(), env)
    fallback = Config() if declared else implied(env)
    providers = declared or {provider.name: provider for provider in fallback.providers}
    routes = read_routes(document.get("models", {}), providers)
    if not declared:
        routes += fallback.routes
    elif not routes:
        routes = (ModelRoute("*", tuple(Target(provider) for provider in declared.values())),)
    check_smart_routing(read_table(document.get("smart_routing", {}), SmartRouting, ("smart_routing",)), routes)
    return Config(
        tuple(providers.values()),
        routes,
        {name: read_changes(document.get(name, {}), shape, (name,)) for name, shape in LIVE_SECTIONS.items()},
        read_table(document.get("timeouts", {}), Timeouts, ("timeouts",)),
        _security(document.get("security", {})),
        _url(read_table(document.get("budgets", {}), _BudgetsTable, ("budgets",)), "budgets", "webhook_url", env),
        _ledger(document.get("ledger", {}), folder, env),
        mcp_servers=read_mcp_servers(document.get("mcp_servers", {}), folder, env),
        runs=read_runs(document.get("runs", {}), folder),
        tracing=read_table(document.get("tracing", {}), TracingSettings, ("tracing",)),
    )


def _security(value: object) -> SecuritySettings:
    settings = read_table(value, SecuritySettings, ("security",))
    for place, network in enumerate(settings.trusted_proxies, 1):
        try:
            ipaddress.ip_network(network, strict=False)
        except ValueError:
            problem = f'entry {place} must be an address or a network, such as "10.0.0.0/8"'
            raise SettingError(("security", "trusted_proxies"), problem) from None
    return settings


def _ledger(value: object, folder: Path, env: Mapping[str, str]) -> LedgerSettings:
    table = read_table(value, _LedgerTable, ("ledger",))
    publish_folder = resolve_path(table.publish_folder, folder) if table.publish_folder else None
    return LedgerSettings(publish_folder, _url(table, "ledger", "publish_url", env), table.publish_seconds)


def _url(table: Struct, section: str, key: str, env: Mapping[str, str]) -> str | None:
    """From `key`, or from the variable that `key_env` names."""
    if variable := getattr(table, f"{key}_env"):
        if not is_http_url(url := env.get(variable, "").strip()):
            raise SettingError((section, f"{key}_env"), "the variable that it names must hold an http or https URL")
    elif (url := getattr(table, key)) and not is_http_url(url):
        raise SettingError((section, key), "must be an http or https URL")
    return url or None
