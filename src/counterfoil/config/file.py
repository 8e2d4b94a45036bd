"""Reads counterfoil.toml."""

import ipaddress
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec import Meta, Struct

from counterfoil.config.logging_settings import LoggingSettings
from counterfoil.config.providers import checked_url, is_http_url, key_from
from counterfoil.config.syntax import parse
from counterfoil.config.tables import KeyPath, Mistake, as_table, read_changes, read_table, spell, suggest
from counterfoil.config.types import (
    PROTOCOL_NAMES,
    AuthStyle,
    Config,
    LongContext,
    ModelRoute,
    Prices,
    ProtocolName,
    Provider,
    SecuritySettings,
    Target,
    Timeouts,
)
from counterfoil.errors import ConfigError

Implied = Callable[[Mapping[str, str]], Config]

_SECTIONS = ("providers", "models", "logging", "timeouts", "security", "budgets")
_RESERVED_SECTIONS = ("resilience", "mcp_servers", "runs")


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
    auth: Annotated[AuthStyle, Meta(description='"auto", "bearer" or "x-api-key"')] = "auto"
    reports_cost: Annotated[bool, Meta(description="true or false, without quotes")] = False


class _BudgetsTable(Struct):
    webhook_url: Annotated[str, Meta(description="a URL in quotes")] = ""
    webhook_url_env: Annotated[str, Meta(description="the name of the environment variable that holds the URL")] = ""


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


def read_config_file(path: Path, env: Mapping[str, str], implied: Implied) -> Config:
    """The file's config. Where it declares no providers, those of `implied` serve."""
    try:
        return _read(parse(path.read_text(encoding="utf-8-sig")), env, implied)
    except OSError as error:
        raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path}: is not UTF-8. Save it as UTF-8") from None
    except ConfigError as error:
        raise ConfigError(f"{path}: {error}") from None


def _read(document: dict[str, Any], env: Mapping[str, str], implied: Implied) -> Config:
    for section in document:
        if section not in _SECTIONS + _RESERVED_SECTIONS:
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
        read_changes(document.get("logging", {}), LoggingSettings, ("logging",)),
        read_table(document.get("timeouts", {}), Timeouts, ("timeouts",)),
        _security(document.get("security", {})),
        _webhook(document.get("budgets", {}), env),
        tuple(f"[{name}] has no effect in this version." for name in _RESERVED_SECTIONS if name in document),
    )


def _provider(name: str, value: object, env: Mapping[str, str]) -> Provider:
    path = ("providers", name)
    table = read_table(value, _ProviderTable, path)
    key = key_from(env, table.api_key_env)
    if table.api_key_env and key is None:
        # A real key can look like a variable's name, but seldom like one in capitals.
        variable = table.api_key_env if table.api_key_env.isupper() else "that it names"
        raise Mistake((*path, "api_key_env"), f"the variable {variable} is not set. Export it, or remove this line")
    url = checked_url(table.base_url, spell((*path, "base_url")))
    return Provider(name, url, key, table.protocols, table.auth, table.reports_cost)


def _security(value: object) -> SecuritySettings:
    settings = read_table(value, SecuritySettings, ("security",))
    for place, network in enumerate(settings.trusted_proxies, 1):
        try:
            ipaddress.ip_network(network, strict=False)
        except ValueError:
            problem = f'entry {place} must be an address or a network, such as "10.0.0.0/8"'
            raise Mistake(("security", "trusted_proxies"), problem) from None
    return settings


def _webhook(value: object, env: Mapping[str, str]) -> str | None:
    table = read_table(value, _BudgetsTable, ("budgets",))
    if table.webhook_url_env:
        if not is_http_url(url := env.get(table.webhook_url_env, "").strip()):
            raise Mistake(("budgets", "webhook_url_env"), "the variable that it names must hold an http or https URL")
        return url
    if table.webhook_url and not is_http_url(table.webhook_url):
        raise Mistake(("budgets", "webhook_url"), "must be an http or https URL")
    return table.webhook_url or None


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
