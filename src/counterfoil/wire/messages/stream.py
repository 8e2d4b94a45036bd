"""Converts between a message and its events."""

from collections.abc import Iterator

from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, JsonObject, as_count, as_json, as_object, as_objects, without
from counterfoil.wire.messages.meter import update_usage
from counterfoil.wire.stream import append_items, append_text, join_texts

_ENDING = ("stop_reason", "stop_sequence")


class MessagesAccumulator:
    """Builds a message from its events."""

    def __init__(self) -> None:
        self._message: JsonObject = {}
        self._usage: JsonObject = {}
        self._blocks: dict[int | None, JsonObject] = {}
        self._incomplete: list[JsonObject] = []

    def add(self, event: JsonObject) -> None:
        index = as_count(event.get("index"))
        match event.get("type"):
            case "content_block_delta" if index in self._blocks:
                _add_delta(self._blocks[index], as_object(event.get("delta")))
            case "content_block_start":
                block = self._blocks[index] = as_object(event.get("content_block")).copy()
                self._incomplete.clear()
                if block.get("type") == "fallback":
                    self._message["model"] = as_object(block.get("to")).get("model")
            case "content_block_stop" if event.get("incomplete") and index in self._blocks:
                # The next block may take this one's index.
                self._incomplete.append(self._blocks.pop(index))
            case "message_start":
                self._message |= as_object(event.get("message"))
                update_usage(self._usage, self._message.get("usage"))
            case "message_delta":
                beside = without(event, "type", "delta", "usage")
                self._message |= as_object(event.get("delta")) | beside
                update_usage(self._usage, event.get("usage"))
            case "error":
                self._message["error"] = event.get("error")

    def result(self) -> JsonObject | None:
        if not self._message and not self._blocks:
            return None
        content = [*jsontext.as_objects(self._message.get("content")), *map(_finished, self._blocks.values())]
        message = self._message | {"content": content, "usage": self._usage}
        if self._incomplete:
            message["incomplete_content"] = [_finished(block) for block in self._incomplete]
        return message


def _add_delta(block: JsonObject, delta: JsonObject) -> None:
    match delta.get("type"):
        case "text_delta":
            append_text(block, "text", delta.get("text"))
        case "thinking_delta":
            append_text(block, "thinking", delta.get("thinking"))
        case "input_json_delta":
            append_text(block, "partial_json", delta.get("partial_json"))
        case "citations_delta":
            append_items(block, "citations", [delta.get("citation")])
        case _:
            block.update((name, value) for name, value in delta.items() if name != "type")


def _finished(growing: JsonObject) -> JsonObject:
    block: JsonObject = join_texts(growing)
    if arguments := jsontext.as_text(block.pop("partial_json", "")):
        try:
            block["input"] = jsontext.loads(arguments.encode(errors="replace"))
        except BadJson:
            # Cut off by the output limit. What there is of it is kept.
            block["partial_json"] = arguments
    return block


def to_events(response: JsonObject) -> Iterator[JsonObject]:
    """Yield the events of a stream that would have given this message."""
    start = without(response, "error") | dict.fromkeys(_ENDING)
    yield {"type": "message_start", "message": start | {"content": []}}
    for index, block in enumerate(as_objects(response.get("content"))):
        emptied, deltas = _split_block(block)
        yield {"type": "content_block_start", "index": index, "content_block": emptied}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    if error := response.get("error"):
        yield {"type": "error", "error": error}
        return
    ending = {name: response.get(name) for name in _ENDING}
    yield {"type": "message_delta", "delta": ending, "usage": response.get("usage")}
    yield {"type": "message_stop"}


def _split_block(block: JsonObject) -> tuple[JsonObject, list[JsonObject]]:
    """Split a block into its start and its deltas. Clients read these fields from the deltas alone."""
    emptied, deltas = dict(block), []
    for name in ("text", "thinking", "signature"):
        if isinstance(block.get(name), str) and block.get("type") in ("text", "thinking"):
            emptied[name] = ""
            deltas.append({"type": f"{name}_delta", name: block[name]})
    if "input" in block:
        arguments = emptied.pop("partial_json", None) or as_json(block["input"])
        emptied["input"] = {}
        deltas.append({"type": "input_json_delta", "partial_json": arguments})
    return emptied, deltas
