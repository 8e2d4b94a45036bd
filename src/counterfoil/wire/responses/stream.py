"""Converts between a response object and its events."""

from collections.abc import Iterator

from counterfoil.wire.jsontext import JsonObject, as_count, as_object, as_objects
from counterfoil.wire.stream import append_items, append_text, join_texts

# The list that a text delta belongs to, and the type of its part.
_PARTS = {
    "response.output_text.delta": ("content", "output_text", "text"),
    "response.refusal.delta": ("content", "refusal", "refusal"),
    "response.reasoning_text.delta": ("content", "reasoning_text", "text"),
    "response.reasoning_summary_text.delta": ("summary", "summary_text", "text"),
}
_FIELDS = {"response.function_call_arguments.delta": "arguments", "response.custom_tool_call_input.delta": "input"}


class ResponsesAccumulator:
    """Builds a response from its events. The closing event has all of it; the others matter if that is lost."""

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
        return self._response | {"output": [join_texts(self._items[index]) for index in sorted(self._items)]}


def _add_text(item: JsonObject, parts: str, part_type: str, field: str, text: object) -> None:
    append_items(item, parts, [])
    if not item[parts] or as_object(item[parts][-1]).get("type") != part_type:
        item[parts].append({"type": part_type})
    append_text(item[parts][-1], field, text)


def to_events(response: JsonObject) -> Iterator[JsonObject]:
    """Yield the events of a stream that would have given this response."""
    return (event | {"sequence_number": number} for number, event in enumerate(_events(response)))


def _events(response: JsonObject) -> Iterator[JsonObject]:
    begun: JsonObject = response | {"status": "in_progress", "output": [], "usage": None, "error": None}
    yield {"type": "response.created", "response": begun}
    for index, item in enumerate(as_objects(response.get("output"))):
        yield from (event | {"output_index": index} for event in _item_events(item))
    ending = (
        "failed" if response.get("error") else "incomplete" if response.get("status") == "incomplete" else "completed"
    )
    yield {"type": f"response.{ending}", "response": response}


def _item_events(item: JsonObject) -> Iterator[JsonObject]:
    place = {"item_id": item.get("id")}
    match item.get("type"):
        case "message":
            yield {"type": "response.output_item.added", "item": item | {"content": []}}
            for index, part in enumerate(as_objects(item.get("content"))):
                yield from (event | place | {"content_index": index} for event in _part_events(part))
        case "function_call":
            yield {"type": "response.output_item.added", "item": item | {"arguments": ""}}
            yield {"type": "response.function_call_arguments.delta", "delta": item.get("arguments"), **place}
            yield {"type": "response.function_call_arguments.done", "arguments": item.get("arguments"), **place}
        case _:
            yield {"type": "response.output_item.added", "item": item}
    yield {"type": "response.output_item.done", "item": item}


def _part_events(part: JsonObject) -> Iterator[JsonObject]:
    is_text = part.get("type") == "output_text"
    yield {"type": "response.content_part.added", "part": part | {"text": ""} if is_text else part}
    if is_text:
        yield {"type": "response.output_text.delta", "delta": part.get("text"), "logprobs": []}
        yield {"type": "response.output_text.done", "text": part.get("text"), "logprobs": []}
    yield {"type": "response.content_part.done", "part": part}
