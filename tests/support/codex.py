"""What a scripted provider says to Codex."""

import json
import uuid

from tests.support.provider import named_events


def says(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def calls(name, namespace=None, **arguments):
    call = {"type": "function_call", "call_id": f"call_{name}", "name": name, "arguments": json.dumps(arguments)}
    return call | ({"namespace": namespace} if namespace else {})


def turn(item, prompt=100, cached=0, output=10, reasoning=0):
    response = {"id": f"resp_{uuid.uuid4().hex}", "object": "response", "model": "scripted"}
    usage = {
        "input_tokens": prompt,
        "input_tokens_details": {"cached_tokens": cached},
        "output_tokens": output,
        "output_tokens_details": {"reasoning_tokens": reasoning},
        "total_tokens": prompt + output,
    }
    return named_events(
        {"type": "response.created", "response": response | {"status": "in_progress", "output": []}},
        {"type": "response.output_item.done", "output_index": 0, "item": item},
        {
            "type": "response.completed",
            "response": response | {"status": "completed", "output": [item], "usage": usage},
        },
    )


def tool_results(request):
    return [item["output"] for item in request.json["input"] if item["type"] == "function_call_output"]
