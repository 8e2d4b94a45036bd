"""Responses events to a response. The closing event has it whole; the rest is for streams that lack one."""

from counterfoil.wire.jsontext import JsonObject, as_count, as_object
from counterfoil.wire.rebuild.base import append_items, append_text, settled

# The list that a text delta belongs to, and the type of its part.
_PARTS = {
    "response.output_text.delta": ("content", "output_text", "text"),
    "response.refusal.delta": ("content", "refusal", "refusal"),
    "response.reasoning_text.delta": ("content", "reasoning_text", "text"),
    "response.reasoning_summary_text.delta": ("summary", "summary_text", "text"),
}
_FIELDS = {"response.function_call_arguments.delta": "arguments", "response.custom_tool_call_input.delta": "input"}


class ResponsesRebuilder:
    def __init__(self) -> None:
        self._response: JsonObject = {}
        self._items: dict[int, JsonObject] = {}

    def add(self, event: JsonObject) -> None:
        kind = event.get("type")
        index = as_count(event.get("output_index"))
        if not isinstance(kind, str):
            return
        if kind in ("response.output_item.added", "response.output_item.done"):
            self._items[len(self._items) if index is None else index] = as_object(event.get("item")).copy()
        elif kind in _FIELDS:
            append_text(self._items.setdefault(index or 0, {}), _FIELDS[kind], event.get("delta"))
        elif kind in _PARTS:
            item = self._items.setdefault(index or 0, {"type": "message", "role": "assistant"})
            _add_text(item, *_PARTS[kind], event.get("delta"))
        elif kind == "error":
            self._response["error"] = event.get("error") or {name: event.get(name) for name in ("code", "message")}
        elif isinstance(event.get("response"), dict):
            self._response = event["response"].copy()

    def result(self) -> JsonObject | None:
        if self._response.get("output") or not self._items:
            return self._response or None
        return self._response | {"output": [settled(self._items[index]) for index in sorted(self._items)]}


def _add_text(item: JsonObject, parts: str, part_type: str, field: str, text: object) -> None:
    append_items(item, parts, [])
    if not item[parts] or as_object(item[parts][-1]).get("type") != part_type:
        item[parts].append({"type": part_type})
    append_text(item[parts][-1], field, text)
