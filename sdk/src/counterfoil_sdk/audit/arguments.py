"""Finding the prompt and the metadata among a function's arguments."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any
from uuid import UUID

from counterfoil_sdk.audit.answers import MAX_ITEM
from counterfoil_sdk.fields import MAX_ITEMS, MAX_VALUE

PROMPT_NAMES = ("prompt", "user_prompt", "message", "messages", "contents", "text", "input", "query")
TEXT_METADATA = ("request_id", "trace_id", "session_id", "provider", "model")
LIST_METADATA = ("tool_names", "retrieval_refs")


class PromptFinder:
    def __init__(self, function: Callable[..., object], name: str | None) -> None:
        try:
            parameters = list(inspect.signature(function).parameters.values())
        except ValueError:  # some built-in functions have no signature
            parameters = [inspect.Parameter("keywords", inspect.Parameter.VAR_KEYWORD)]
        if name and not any(each.name == name or each.kind is each.VAR_KEYWORD for each in parameters):
            raise ValueError(f"prompt_arg: the function has no parameter named {name!r}")
        self._positional = [each.name for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
        self._name = name

    def find(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, int | str] | None:
        """The container that holds the prompt, and the prompt's place in it."""
        named: dict[str, tuple[Any, int | str]] = {
            name: (args, n) for n, name in enumerate(self._positional[: len(args)])
        }
        named |= {name: (kwargs, name) for name in kwargs}
        if self._name:
            return named.get(self._name)
        for name in PROMPT_NAMES:
            if (found := named.get(name)) and found[0][found[1]] is not None:
                return found
        others = [found for name, found in named.items() if name not in (*TEXT_METADATA, *LIST_METADATA)]
        others += [(args, n) for n in range(len(self._positional), len(args))]
        others.sort(key=lambda found: found[0] is kwargs)
        for kind in (str, list | tuple | dict):
            for container, place in others:
                if isinstance(container[place], kind):
                    return container, place
        return None


def argument_metadata(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Only names and numbers are taken: an object written out, such as a retrieved document, could hold content."""
    found: dict[str, Any] = {name: str(kwargs[name])[:MAX_VALUE] for name in TEXT_METADATA if _is_id(kwargs.get(name))}
    for name in LIST_METADATA:
        if isinstance(value := kwargs.get(name), list | tuple):
            found[name] = [str(item)[:MAX_ITEM] for item in value[:MAX_ITEMS] if _is_id(item)]
        elif _is_id(value):
            found[name] = str(value)[:MAX_VALUE]
    return found


def _is_id(value: object) -> bool:
    return isinstance(value, str | int | UUID)
