"""What an answer or a stream's chunks add to the metadata of a record."""

from typing import Any

from counterfoil_sdk.fields import MAX_ITEM, MAX_ITEMS, MAX_TOKENS, MAX_VALUE, USAGE_KEYS

TOOL_CALLS = ("tool_use", "server_tool_use", "mcp_tool_use", "function_call", "custom_tool_call", "mcp_call")


class AnswerFacts:
    """Metadata gathered from attributes. A dict gives none, because its `id` or `model` could be anything."""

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
