"""Finds the prompt and the metadata among a function's arguments."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping
from typing import Any
from uuid import UUID

from counterfoil_sdk.fields import MAX_ITEM, MAX_ITEMS, MAX_VALUE

PROMPT_NAMES = ("prompt", "user_prompt", "message", "messages", "contents", "text", "input", "query")
TEXT_METADATA = ("request_id", "trace_id", "session_id", "provider", "model")
LIST_METADATA = ("tool_names", "retrieval_refs")

Slot = tuple[Any, int | str]  # args and an index, or kwargs and a name


class PromptFinder:
    """Locates the prompt in calls to one function: by the given name, by a usual name, or by type."""

    def __init__(self, function: Callable[..., object], name: str | None) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # some built-in functions have no signature
            parameters = [inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)]
        if name and not any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters):
            raise ValueError(f"prompt_arg: the function has no parameter named {name!r}")
        self._positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._name = name
        self._defaults = {
            each.name: each.default
            for each in parameters
            if each.name == name and each.default is not each.empty and each.kind is not each.POSITIONAL_ONLY
        }

    def find(self, args: list[Any], kwargs: dict[str, Any]) -> Slot | None:
        named: dict[str, Slot] = {name: (args, n) for n, name in enumerate(self._positional[: len(args)])}
        for name in self._defaults.keys() - named.keys():
            kwargs.setdefault(name, self._defaults[name])
        named |= {name: (kwargs, name) for name in kwargs}
        if self._name:
            return named.get(self._name)
        if usual := [named[name] for name in PROMPT_NAMES if name in named and _value_at(named[name]) is not None]:
            return min(usual, key=_is_empty_text)
        others = [slot for name, slot in named.items() if name not in (*TEXT_METADATA, *LIST_METADATA)]
        others += [(args, n) for n in range(len(self._positional), len(args))]
        others.sort(key=lambda slot: slot[0] is kwargs)
        for kind in (str, list | tuple | dict):
            for slot in others:
                if isinstance(_value_at(slot), kind):
                    return slot
        return next((slot for slot in others if slot is not named.get("self") and _is_request(_value_at(slot))), None)


def argument_metadata(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Return the metadata in keyword arguments. Only names and numbers count, as an object could hold content."""
    found: dict[str, Any] = {name: str(kwargs[name])[:MAX_VALUE] for name in TEXT_METADATA if _is_id(kwargs.get(name))}
    for name in LIST_METADATA:
        if isinstance(value := kwargs.get(name), list | tuple):
            found[name] = [str(item)[:MAX_ITEM] for item in value[:MAX_ITEMS] if _is_id(item)]
        elif _is_id(value):
            found[name] = str(value)[:MAX_VALUE]
    return found


def _value_at(slot: Slot) -> object:
    return slot[0][slot[1]]


def _is_empty_text(slot: Slot) -> bool:
    return isinstance(value := _value_at(slot), str) and not value


def _is_request(value: object) -> bool:
    return isinstance(value, bytes) or dataclasses.is_dataclass(type(value)) or hasattr(type(value), "model_dump")


def _is_id(value: object) -> bool:
    return isinstance(value, str | int | UUID)
