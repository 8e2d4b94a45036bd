"""A response as the events of the Responses API."""

from collections.abc import Iterator

from counterfoil.wire.jsontext import JsonObject, as_objects


def events(reply: JsonObject) -> Iterator[JsonObject]:
    return (event | {"sequence_number": number} for number, event in enumerate(_events(reply)))


def _events(reply: JsonObject) -> Iterator[JsonObject]:
    begun: JsonObject = reply | {"status": "in_progress", "output": [], "usage": None, "error": None}
    yield {"type": "response.created", "response": begun}
    for index, item in enumerate(as_objects(reply.get("output"))):
        yield from (event | {"output_index": index} for event in _of_item(item))
    ending = "failed" if reply.get("error") else "incomplete" if reply.get("status") == "incomplete" else "completed"
    yield {"type": f"response.{ending}", "response": reply}


def _of_item(item: JsonObject) -> Iterator[JsonObject]:
    place = {"item_id": item.get("id")}
    match item.get("type"):
        case "message":
            yield {"type": "response.output_item.added", "item": item | {"content": []}}
            for index, part in enumerate(as_objects(item.get("content"))):
                yield from (event | place | {"content_index": index} for event in _of_part(part))
        case "function_call":
            yield {"type": "response.output_item.added", "item": item | {"arguments": ""}}
            yield {"type": "response.function_call_arguments.delta", "delta": item.get("arguments"), **place}
            yield {"type": "response.function_call_arguments.done", "arguments": item.get("arguments"), **place}
        case _:
            yield {"type": "response.output_item.added", "item": item}
    yield {"type": "response.output_item.done", "item": item}


def _of_part(part: JsonObject) -> Iterator[JsonObject]:
    is_text = part.get("type") == "output_text"
    yield {"type": "response.content_part.added", "part": part | {"text": ""} if is_text else part}
    if is_text:
        yield {"type": "response.output_text.delta", "delta": part.get("text"), "logprobs": []}
        yield {"type": "response.output_text.done", "text": part.get("text"), "logprobs": []}
    yield {"type": "response.content_part.done", "part": part}
