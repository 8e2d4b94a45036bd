"""Reads counterfoil.toml."""

import ipaddress
import os
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from counterfoil.config.mcp import read_mcp_servers
from counterfoil.config.providers import checked_url, is_http_url, key_from
from counterfoil.config.runs import read_runs
from counterfoil.config.syntax import parse
from counterfoil.config.tables import KeyPath, Mistake, as_table, read_changes, read_table, spell, suggest
from counterfoil.config.tuning import LIVE_SECTIONS
from counterfoil.config.types import (
    PROTOCOL_NAMES,
    AuthStyle,
    Config,
    LedgerSettings,
    LongContext,
    ModelRoute,
    Prices,
    ProtocolName,
    Provider,
    Seconds,
    SecuritySettings,
    Target,
    Timeouts,
    TracingSettings,
)
from counterfoil.errors import ConfigError

Implied = Callable[[Mapping[str, str]], Config]
_Url = Annotated[str, Meta(description="a URL in quotes")]
_UrlVariable = Annotated[str, Meta(description="the name of the environment variable that holds the URL")]

_SECTIONS = (
    *("providers", "models", "mcp_servers", *LIVE_SECTIONS),
    *("timeouts", "security", "budgets", "ledger", "tracing", "runs"),
)


class _ProviderTable(Struct):
    base_url: Annotated[str, Meta(description='a URL in quotes, such as "http://127.0.0.1:11434/v1"')]
    api_key_env: Annotated[
        str,
        Meta(
            pattern=r"^[A-Za-z_]\w{0,63}\Z",
            description='the name of the environment variable that holds the key, such as "OPENAI_API_KEY"',
        ),
    ] = ""
    protocols: Annotated[
        tuple[ProtocolName, ...],
        Meta(min_length=1, description=f'a list such as ["chat"], out of {", ".join(PROTOCOL_NAMES)}'),
    ] = PROTOCOL_NAMES
    auth: Annotated[AuthStyle, Meta(description='"auto", "bearer", "x-api-key" or "client"')] = "auto"
    reports_cost: Annotated[bool, Meta(description="true or false, without quotes")] = False


class _BudgetsTable(Struct):
    webhook_url: _Url = ""
    webhook_url_env: _UrlVariable = ""


class _LedgerTable(Struct):
    publish_folder: Annotated[str, Meta(pattern=r"\A[^\x00]*\Z", description="the path of a folder, in quotes")] = ""
    publish_url: _Url = ""
    publish_url_env: _UrlVariable = ""
    publish_seconds: Seconds = LedgerSettings.publish_seconds


class _PricedTable(Prices, frozen=True, kw_only=True):
    long_context: Annotated[
        dict[str, Any] | None, Meta(description="a table such as { above_tokens = 200000, input_cost_per_1m = 6 }")
    ] = None
    max_output_tokens: Annotated[int, Meta(ge=0, le=10**9, description="a number of tokens, such as 32768")] = 0


class _ModelTable(_PricedTable, frozen=True, kw_only=True):
    providers: Annotated[
        list[str | dict[str, Any]], Meta(min_length=1, description='a list of provider names, such as ["openai"]')
    ]


class _TargetTable(_PricedTable, frozen=True, kw_only=True):
    name: Annotated[str, Meta(description="the name of a provider")]
    model: Annotated[str | None, Meta(description="the model's name at that provider, in quotes")] = None


def read_config_file(path: Path, env: Mapping[str, str], implied: Implied, unread: Collection[str] = ()) -> Config:
    """The file's config. Where it declares no providers, those of `implied` serve."""
    try:
        document = parse(path.read_text(encoding="utf-8-sig"))
        wanted = {name: table for name, table in document.items() if name not in unread}
        return replace(_read(wanted, path.parent, env, implied), file=path.absolute())
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8. Save it as UTF-8") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _read(document: dict[str, Any], folder: Path, env: Mapping[str, str], implied: Implied) -> Config:
    for section in document:
        if section not in _SECTIONS:
            raise Mistake((section,), f"unknown section. {suggest(section, _SECTIONS)}")
    declared = {
        name: _provider(name, table, env)
        for name, table in as_table(document.get("providers", {}), ("providers",)).items()
    }
    fallback = Config() if declared else implied(env)
    providers = declared or {provider.name: provider for provider in fallback.providers}
    routes = tuple(
        _route(pattern, table, providers)
        for pattern, table in as_table(document.get("models", {}), ("models",)).items()
    )
    if not declared:
        routes += fallback.routes
    elif not routes:
        routes = (ModelRoute("*", tuple(Target(provider) for provider in declared.values())),)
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


def _provider(name: str, value: object, env: Mapping[str, str]) -> Provider:
    path = ("providers", name)
    table = read_table(value, _ProviderTable, path)
    if table.auth == "client" and table.api_key_env:
        raise Mistake((*path, "api_key_env"), 'has no use with auth = "client", which passes on the caller\'s login')
    key = key_from(env, table.api_key_env)
    if table.api_key_env and key is None:
        # A real key can look like a variable's name, but seldom like one in capitals.
        variable = table.api_key_env if table.api_key_env.isupper() else "that it names"
        raise Mistake((*path, "api_key_env"), f"the variable {variable} is not set. Export it, or remove this line")
    url = checked_url(table.base_url, spell((*path, "base_url")))
    return Provider(name, url, key, table.protocols, table.auth, table.reports_cost, table.auth == "client")


def _security(value: object) -> SecuritySettings:
    settings = read_table(value, SecuritySettings, ("security",))
    for place, network in enumerate(settings.trusted_proxies, 1):
        try:
            ipaddress.ip_network(network, strict=False)
        except ValueError:
            problem = f'entry {place} must be an address or a network, such as "10.0.0.0/8"'
            raise Mistake(("security", "trusted_proxies"), problem) from None
    return settings


def _ledger(value: object, folder: Path, env: Mapping[str, str]) -> LedgerSettings:
    table = read_table(value, _LedgerTable, ("ledger",))
    given = Path(os.path.expanduser(table.publish_folder))  # noqa: PTH111 - Path's own raises for an unknown user
    publish_folder = (folder / given).absolute() if table.publish_folder else None
    return LedgerSettings(publish_folder, _url(table, "ledger", "publish_url", env), table.publish_seconds)


def _url(table: Struct, section: str, key: str, env: Mapping[str, str]) -> str | None:
    """From `key`, or from the variable that `key_env` names."""
    if variable := getattr(table, f"{key}_env"):
        if not is_http_url(url := env.get(variable, "").strip()):
            raise Mistake((section, f"{key}_env"), "the variable that it names must hold an http or https URL")
    elif (url := getattr(table, key)) and not is_http_url(url):
        raise Mistake((section, key), "must be an http or https URL")
    return url or None


def _route(pattern: str, value: object, providers: Mapping[str, Provider]) -> ModelRoute:
    path = ("models", pattern)
    model = read_table(value, _ModelTable, path)
    targets = []
    for entry in model.providers:
        target = read_table({"name": entry} if isinstance(entry, str) else entry, _TargetTable, (*path, "providers"))
        if target.name not in providers:
            raise Mistake(
                (*path, "providers"),
                f"there is no [{spell(('providers', target.name))}]. {suggest(target.name, providers)}",
            )
        long_context = _long_context(target, (*path, "providers")) or _long_context(model, path)
        most = target.max_output_tokens or model.max_output_tokens or None
        targets.append(Target(providers[target.name], target.model, _overlay(model, target), long_context, most))
    return ModelRoute(pattern, tuple(targets))


def _long_context(table: _PricedTable, path: KeyPath) -> LongContext | None:
    if table.long_context is None:
        return None
    return read_table(table.long_context, LongContext, (*path, "long_context"))


def _overlay(*tables: Prices) -> Prices:
    """Each price from the last table that has it."""
    return Prices(
        **{
            name: price
            for table in tables
            for name, price in msgspec.structs.asdict(table).items()
            if price is not None and name in Prices.__struct_fields__
        }
    )
