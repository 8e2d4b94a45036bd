"""Compares two configs, to find what a running server can reload and what needs a restart."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import msgspec

from counterfoil.config.types import Config, ModelRoute, Provider, Target

_Part = TypeVar("_Part", Provider, Target)

# A field that is added later needs a restart until it is listed here.
_RELOADED = ("providers", "routes", "mcp_servers", "pinned", "text")
_NAMES_IN_FILE = {"budget_webhook": "budgets.webhook_url", "runs.jobs": "runs"}


def reloaded(running: Config, new: Config) -> Config:
    """Return the running config with the reloadable parts of the new one.

    An unchanged provider or target stays the same object, so that the state that is keyed by it survives.
    """
    providers = {each: _reuse(each, running.providers) for each in new.providers}
    old_targets = {route.pattern: route.targets for route in running.routes}

    def targets_for(route: ModelRoute) -> tuple[Target, ...]:
        known = old_targets.get(route.pattern, ())
        return tuple(_reuse(replace(target, provider=providers[target.provider]), known) for target in route.targets)

    routes = [replace(route, targets=targets_for(route)) for route in new.routes]
    new = replace(new, providers=tuple(providers.values()), routes=tuple(routes))
    return replace(running, **{name: getattr(new, name) for name in _RELOADED})


def awaiting_restart(running: Config, new: Config) -> list[str]:
    """Return the changed settings that need a restart, by their names in the file."""
    before, after = (
        dict(flatten_settings({name: value for name, value in field_values(config).items() if name not in _RELOADED}))
        for config in (running, new)
    )
    return [_name_in_file(path) for path in before | after if before.get(path) != after.get(path)]


def flatten_settings(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the path and value of every setting that is not None, at any depth."""
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    elif is_dataclass(value):
        value = field_values(value)
    if isinstance(value, Mapping):
        for name, each in value.items():
            yield from flatten_settings(each, (*path, name))
    elif value is not None:
        yield path, value


def field_values(value: Any) -> dict[str, Any]:
    """Return a dataclass's fields by name, without copying their values."""
    return {field.name: getattr(value, field.name) for field in fields(value)}


def _reuse(new: _Part, known: Sequence[_Part]) -> _Part:
    settings = field_values(new)
    return next((old for old in known if field_values(old) == settings), new)


def _name_in_file(path: tuple[str, ...]) -> str:
    name = ".".join(path)
    for ours, theirs in _NAMES_IN_FILE.items():
        if name.startswith(ours):
            return theirs + name.removeprefix(ours)
    return name
