"""Anthropic's events to a message."""

from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import BadJson, JsonObject, as_count, as_object, without
from counterfoil.wire.messages import update_usage
from counterfoil.wire.rebuild.base import append_items, append_text, settled


class MessagesRebuilder:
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
    block: JsonObject = settled(growing)
    if arguments := jsontext.as_text(block.pop("partial_json", "")):
        try:
            block["input"] = jsontext.loads(arguments.encode(errors="replace"))
        except BadJson:
            # Cut off by the output limit. What there is of it is kept.
            block["partial_json"] = arguments
    return block
