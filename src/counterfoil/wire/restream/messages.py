"""A message as Anthropic's events."""

from collections.abc import Iterator

from counterfoil.wire.jsontext import JsonObject, as_json, as_objects, without

_ENDING = ("stop_reason", "stop_sequence")


def events(reply: JsonObject) -> Iterator[JsonObject]:
    start = without(reply, "error") | dict.fromkeys(_ENDING)
    yield {"type": "message_start", "message": start | {"content": []}}
    for index, block in enumerate(as_objects(reply.get("content"))):
        emptied, deltas = _taken_apart(block)
        yield {"type": "content_block_start", "index": index, "content_block": emptied}
        yield from ({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)
        yield {"type": "content_block_stop", "index": index}
    if error := reply.get("error"):
        yield {"type": "error", "error": error}
        return
    yield {"type": "message_delta", "delta": {name: reply.get(name) for name in _ENDING}, "usage": reply.get("usage")}
    yield {"type": "message_stop"}


def _taken_apart(block: JsonObject) -> tuple[JsonObject, list[JsonObject]]:
    """Clients read these fields from the deltas alone."""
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
