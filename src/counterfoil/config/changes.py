"""What a running server takes from a config that it reads again, and what has to wait for its next start."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from typing import Any, TypeVar

import msgspec

from counterfoil.config.types import Config, Provider, Target

_Part = TypeVar("_Part", Provider, Target)

# A field that is added later needs a restart until it is listed here.
_RELOADED = ("providers", "routes", "mcp_servers", "pinned", "text")
_AS_IN_THE_FILE = {"budget_webhook": "budgets.webhook_url", "runs.jobs": "runs"}


def reloaded(running: Config, read: Config) -> Config:
    """A provider or a target that has not changed stays the same object, and so keeps what was learnt of it."""
    providers = {each: _kept(each, running.providers) for each in read.providers}
    before = {route.pattern: route.targets for route in running.routes}

    def target_for(pattern: str, target: Target) -> Target:
        return _kept(replace(target, provider=providers[target.provider]), before.get(pattern, ()))

    routes = [
        replace(route, targets=tuple(target_for(route.pattern, each) for each in route.targets))
        for route in read.routes
    ]
    read = replace(read, providers=tuple(providers.values()), routes=tuple(routes))
    return replace(running, **{name: getattr(read, name) for name in _RELOADED})


def awaiting_restart(running: Config, read: Config) -> list[str]:
    """By their names in the file."""
    now, wanted = (
        dict(flatten_settings({name: value for name, value in field_values(config).items() if name not in _RELOADED}))
        for config in (running, read)
    )
    return [_spelled(path) for path in now | wanted if now.get(path) != wanted.get(path)]


def flatten_settings(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Every setting that has a value, however deep it lies."""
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
    return {field.name: getattr(value, field.name) for field in fields(value)}


def _kept(new: _Part, known: Sequence[_Part]) -> _Part:
    settings = field_values(new)
    return next((old for old in known if field_values(old) == settings), new)


def _spelled(path: tuple[str, ...]) -> str:
    name = ".".join(path)
    for ours, theirs in _AS_IN_THE_FILE.items():
        if name.startswith(ours):
            return theirs + name.removeprefix(ours)
    return name
