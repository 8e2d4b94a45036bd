"""A chat completion as chunks."""

from counterfoil.wire.jsontext import JsonObject, as_object, as_objects, without


def chunks(reply: JsonObject, wants_usage: bool) -> list[JsonObject]:
    head = without(reply, "choices", "usage", "error") | {"object": "chat.completion.chunk"}
    found = []
    for place, choice in enumerate(as_objects(reply.get("choices"))):
        delta = {"role": "assistant"} | as_object(choice.get("message"))
        if calls := as_objects(delta.get("tool_calls")):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        start = {"index": choice.get("index", place), "logprobs": choice.get("logprobs"), "finish_reason": None}
        found.append(head | {"choices": [start | {"delta": delta}]})
        found.append(head | {"choices": [start | without(choice, "message") | {"delta": {}, "logprobs": None}]})
    # A client that has not asked for usage expects a choice in every chunk.
    if not found or (wants_usage and reply.get("usage")):
        found.append(head | {"choices": []})
    found[-1] |= {name: reply[name] for name in ("usage", "error") if reply.get(name)}
    return found
