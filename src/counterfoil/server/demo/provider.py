"""A provider on loopback that knows the samples by heart."""

import asyncio
import json
import random

from aiohttp import web

from counterfoil.ids import new_ulid
from counterfoil.server.demo import samples
from counterfoil.wire.jsontext import JsonObject
from counterfoil.wire.protocols import CHAT
from counterfoil.wire.request import BYTES_PER_TOKEN
from counterfoil.wire.restream import stream_of

_OTHER = "This is a sample provider, which knows only a few answers."
_FAILING_SHARE = 0.04


async def answer(exchange: web.BaseRequest) -> web.StreamResponse:
    if not exchange.path.endswith("/chat/completions"):
        return web.json_response({"data": []})
    request = await exchange.json()
    await asyncio.sleep(min(random.lognormvariate(-1.8, 0.6), 1))
    if exchange.path.startswith("/flaky/") and random.random() < _FAILING_SHARE:
        return web.json_response({"error": {"message": "A sample outage.", "type": "server_error"}}, status=503)
    reply = _completion(request)
    if not request.get("stream"):
        return web.json_response(reply)
    stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
    await stream.prepare(exchange)
    for event in stream_of(CHAT, reply, request):
        await stream.write(event)
        await asyncio.sleep(0.03)
    return stream


def _completion(request: JsonObject) -> JsonObject:
    history, message = request["messages"], _message(request)
    usage = {
        "prompt_tokens": _tokens(history),
        "completion_tokens": _tokens(message),
        "prompt_tokens_details": {"cached_tokens": _tokens(history[:-1]) // 64 * 64},
    }
    choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
    head = {"id": f"sample-{new_ulid()}", "object": "chat.completion", "created": 0, "model": request["model"]}
    return head | {"choices": [choice], "usage": usage}


def _message(request: JsonObject) -> JsonObject:
    history, steps = request["messages"], samples.STEPS.get(request["model"], ())
    if request.get("tools") != [samples.SHELL]:
        return {"role": "assistant", "content": samples.QUESTIONS.get(str(history[-1].get("content")), _OTHER)}
    if (done := sum(each["role"] == "tool" for each in history)) >= len(steps):
        return {"role": "assistant", "content": samples.SUMMARY}
    thought, command, _ = steps[done]
    function = {"name": "shell", "arguments": json.dumps({"command": command})}
    call = {"id": f"call_{done + 1}", "type": "function", "function": function}
    return {"role": "assistant", "content": None, "reasoning_content": thought, "tool_calls": [call]}


def _tokens(value: object) -> int:
    return len(json.dumps(value)) // BYTES_PER_TOKEN
