"""Checks a TOML table against a struct, and explains a mistake in terms of the file."""

import difflib
import json
import re
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any, TypeVar, get_args

import msgspec

from counterfoil.errors import ConfigError

Shape = TypeVar("Shape", bound=msgspec.Struct)
KeyPath = tuple[str, ...]

# Rates are stored as 64-bit counts of picodollars per million units.
_HIGHEST_PRICES = {"cost_per_image": 9, "web_search_cost_per_1k": 9_000}
_HIGHEST_TOKEN_PRICE = 1_000_000


class Mistake(ConfigError):
    """Values are never quoted back: the wrong one may be a key that was pasted in the wrong place."""

    def __init__(self, path: KeyPath, problem: str) -> None:
        super().__init__(f"{spell(path)}: {problem}")
        self.path = path


def spell(path: KeyPath) -> str:
    return ".".join(key if re.fullmatch(r"[\w-]+", key, re.ASCII) else json.dumps(key) for key in path)


def suggest(word: str, choices: Collection[str]) -> str:
    close = difflib.get_close_matches(word.lower(), choices, n=1)
    return f'Did you mean "{close[0]}"?' if close else f"The choices are: {', '.join(choices) or 'none yet'}."


def as_table(value: object, path: KeyPath) -> dict[str, object]:
    if not isinstance(value, dict):
        raise Mistake(path, f"must be a table. Start it with the line [{spell(path)}]")
    return value


def read_table(value: object, shape: type[Shape], path: KeyPath) -> Shape:
    table = as_table(value, path)
    fields = {field.name: field for field in msgspec.structs.fields(shape)}
    for key in table:
        if key in fields:
            continue
        if isinstance(table[key], dict) and len(path) == 2 and not difflib.get_close_matches(key, fields):
            quoted = spell((path[0], f"{path[1]}.{key}"))
            raise Mistake((*path, key), f"unknown key. A name with a dot needs quotes: [{quoted}]")
        raise Mistake((*path, key), f"unknown key. {suggest(key, fields)}")
    values: dict[str, object] = {}
    for name, field in fields.items():
        expected = get_args(field.type)[-1].description
        if name in table and isinstance(field.default, msgspec.Struct):
            values[name] = read_table(table[name], type(field.default), (*path, name))
        elif name in table:
            values[name] = _convert(table[name], field.type, (*path, name), expected)
        elif field.required:
            raise Mistake((*path, name), f"is missing. It must be {expected}")
    return shape(**values)


def read_changes(value: object, shape: type[Shape], path: KeyPath) -> dict[str, object]:
    """Only the fields that the table names. Those of a table within it get names such as `judge.model`."""
    checked = dotted(msgspec.structs.asdict(read_table(value, shape, path)))
    named = as_table(value, path)
    return {name: each for name, each in checked.items() if _is_named(named, *name.split("."))}


def dotted(values: Mapping[str, object]) -> dict[str, object]:
    flat: dict[str, object] = {}
    for name, value in values.items():
        if isinstance(value, msgspec.Struct):
            flat |= {f"{name}.{inner}": each for inner, each in msgspec.structs.asdict(value).items()}
        else:
            flat[name] = value
    return flat


def from_dotted(values: Mapping[str, object], shape: type[Shape]) -> Shape:
    nested: dict[str, Any] = {}
    for name, value in values.items():
        outer, _, inner = name.rpartition(".")
        (nested.setdefault(outer, {}) if outer else nested)[inner] = value
    return msgspec.convert(nested, shape)


def _is_named(table: Mapping[str, Any], name: str, *inner: str) -> bool:
    return name in table and all(each in table[name] for each in inner)


def _convert(value: object, kind: object, path: KeyPath, expected: str) -> object:
    try:
        converted: object = msgspec.convert(value, kind)
    except (msgspec.ValidationError, UnicodeEncodeError):  # JSON can hold half a surrogate pair
        raise Mistake(path, f"must be {expected}") from None
    if isinstance(converted, Decimal):
        highest = _HIGHEST_PRICES.get(path[-1], _HIGHEST_TOKEN_PRICE)
        if not (converted.is_finite() and 0 <= converted <= highest):
            raise Mistake(path, f"must be between 0 and {highest}")
    return converted
