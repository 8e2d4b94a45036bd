"""Extracts text (for the rules) and metadata (for the record) from a function's arguments, answer or stream."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from uuid import UUID

from counterfoil_sdk.audit.values import is_media
from counterfoil_sdk.fields import MAX_ITEM, MAX_ITEMS, MAX_TOKENS, MAX_VALUE, USAGE_KEYS

PROMPT_NAMES = ("prompt", "user_prompt", "message", "messages", "contents", "text", "input", "query")
TEXT_METADATA = ("request_id", "trace_id", "session_id", "provider", "model")
LIST_METADATA = ("tool_names", "retrieval_refs")

Slot = tuple[Any, int | str]  # args and an index, or kwargs and a name

# Fields of a provider's objects that are not text. They are skipped only in such objects.
NON_TEXT_FIELDS = frozenset(
    {"id", "item_id", "call_id", "object", "type", "role", "model", "status", "system_fingerprint", "service_tier"}
    | {"signature", "encrypted_content", "obfuscation", "logprobs", "finish_reason", "stop_reason"}
)
TOOL_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use", "function_call", "custom_tool_call", "mcp_call")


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


def texts_by_path(value: object, path: str = "", from_provider: bool = False) -> Iterator[tuple[str, str]]:
    """Yield each string of a JSON value with its path. A stream's text continues at the same path in later chunks."""
    if is_media(value):
        return
    if isinstance(value, str):
        yield path, value
    elif isinstance(value, list):
        for position, item in enumerate(value):
            index = item.get("index", position) if isinstance(item, dict) else position
            yield from texts_by_path(item, f"{path}/{index}", from_provider)
    elif isinstance(value, dict):
        from_provider = from_provider or (not path and _is_from_a_provider(value))
        # A Responses object also echoes the request's instructions and tools.
        keys = ["output"] if from_provider and value.get("object") == "response" else value
        for key in keys:
            if not (from_provider and key in NON_TEXT_FIELDS):
                yield from texts_by_path(value.get(key), f"{path}/{key}", from_provider and key != "input")


def answer_text(value: object) -> str:
    return "\n".join(text for _, text in texts_by_path(value))


def stream_text(chunks: list[Any]) -> str:
    paths: dict[str, list[str]] = {}
    for chunk in chunks:
        for path, text in texts_by_path(chunk):
            paths.setdefault(path, []).append(text)
    return "\n".join("".join(texts) for texts in paths.values())


def _is_from_a_provider(value: dict[str, Any]) -> bool:
    kind = str(value.get("object") or value.get("type"))
    return kind.startswith(("chat.completion", "text_completion", "response", "message", "content_block"))


class AnswerMetadata:
    """Collects the model, usage and tool names from answers. Dicts are ignored: their `id` could be anything."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}
        self._usage: dict[str, int] = {}
        self._tools: dict[str, None] = {}
        self._choices: set[int] = set()

    def read(self, answer: object) -> None:
        if isinstance(answer, str | bytes | dict | list):
            return
        kind = getattr(answer, "type", None)
        if kind == "message_start":
            answer = getattr(answer, "message", None)
        elif isinstance(kind, str) and kind.startswith("response."):
            answer = getattr(answer, "response", answer)
        for name in ("id", "model", "provider"):
            if isinstance(value := getattr(answer, name, None), str) and value:
                self._names[name] = value[:MAX_VALUE]
        for name in USAGE_KEYS:
            if type(count := getattr(getattr(answer, "usage", None), name, None)) is int and count >= 0:
                self._usage[name] = min(count, MAX_TOKENS)
        for position, choice in enumerate(_items(answer, "choices")):
            self._read_choice(choice, position)
        started = [getattr(answer, name, None) for name in ("content_block", "item")]
        for block in (*_items(answer, "content"), *_items(answer, "output"), *started):
            if getattr(block, "type", None) in TOOL_CALLS:
                self._add_tool(block)

    def metadata(self) -> dict[str, Any]:
        found = {"usage": self._usage, "choice_count": len(self._choices), "tool_names": list(self._tools)[:MAX_ITEMS]}
        return self._names | {name: value for name, value in found.items() if value}

    def _read_choice(self, choice: object, position: int) -> None:
        index = getattr(choice, "index", None)
        self._choices.add(index if isinstance(index, int) else position)
        message = getattr(choice, "message", None) or getattr(choice, "delta", None)
        self._add_tool(getattr(message, "function_call", None))
        for call in _items(message, "tool_calls"):
            self._add_tool(getattr(call, "function", None) or getattr(call, "custom", None))

    def _add_tool(self, call: object) -> None:
        if isinstance(name := getattr(call, "name", None), str) and name:
            self._tools[name[:MAX_ITEM]] = None


def _items(owner: object, name: str) -> list[Any] | tuple[Any, ...]:
    items = getattr(owner, name, None)
    return items if isinstance(items, list | tuple) else ()
