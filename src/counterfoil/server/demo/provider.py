"""The demo's mock provider."""

import asyncio
import json
import random

from aiohttp import web

from counterfoil.core.ids import new_ulid
from counterfoil.server.demo import samples
from counterfoil.wire.chat import CHAT
from counterfoil.wire.jsontext import JsonObject
from counterfoil.wire.request import BYTES_PER_TOKEN

_DEFAULT_ANSWER = "This is a sample provider, which knows only a few answers."
_FAILURE_RATE = 0.04
_CACHED_BLOCK = 64  # tokens


class Provider:
    """A loopback server with scripted answers. It also acts as the search engine and the MCP server."""

    def __init__(self) -> None:
        self._cached: set[int] = set()

    async def answer(self, exchange: web.BaseRequest) -> web.StreamResponse:
        if exchange.path == "/search":
            return _search(exchange.query.get("q", ""))
        if exchange.method != "POST":
            return web.json_response({"data": []})
        request = await exchange.json()
        if exchange.path == "/mcp":
            return _mcp(request)
        await asyncio.sleep(min(random.lognormvariate(-1.8, 0.6), 1))
        if exchange.path.startswith("/flaky/") and random.random() < _FAILURE_RATE:
            return _failure(503, "A sample outage.")
        if failure := samples.FAILURES.get(str(request["messages"][-1].get("content"))):
            return _failure(*failure)
        response = self._completion(request)
        if not request.get("stream"):
            return web.json_response(response)
        stream = web.StreamResponse(headers={"content-type": "text/event-stream"})
        await stream.prepare(exchange)
        for event in CHAT.restream(response, request):
            await stream.write(event)
            await asyncio.sleep(0.03)
        return stream

    def _completion(self, request: JsonObject) -> JsonObject:
        history, message = request["messages"], _message(request)
        usage = {
            "prompt_tokens": _tokens(history),
            "completion_tokens": _tokens(message),
            "prompt_tokens_details": {"cached_tokens": self._read_cache(history)},
        }
        choice = {"index": 0, "message": message, "finish_reason": "tool_calls" if "tool_calls" in message else "stop"}
        envelope = {"id": f"sample-{new_ulid()}", "object": "chat.completion", "created": 0, "model": request["model"]}
        return envelope | {"choices": [choice], "usage": usage}

    def _read_cache(self, history: list[JsonObject]) -> int:
        """Return the tokens in the longest prefix of the conversation that was seen before."""
        start = known = tokens = 0
        for message in history:
            start, tokens = hash((start, json.dumps(message))), tokens + _tokens(message)
            known = tokens if start in self._cached else known
            self._cached.add(start)
        return known // _CACHED_BLOCK * _CACHED_BLOCK


def _message(request: JsonObject) -> JsonObject:
    history, steps = request["messages"], samples.STEPS.get(request["model"], ())
    question = str(next((each.get("content") for each in history if each["role"] == "user"), ""))
    done = sum(each["role"] == "tool" for each in history)
    if request["model"] == "sample-judge":
        return _text("simple")
    if question == samples.SIDE_TASK:
        return _text(samples.SIDE_ANSWER)
    if question in samples.SEARCHES:
        query, answer = samples.SEARCHES[question]
        return _text(answer) if done else _tool_call(1, "That may have changed lately.", "web_search", query=query)
    if request.get("tools") != [samples.SHELL]:
        return _text(samples.QUESTIONS.get(question, _DEFAULT_ANSWER))
    if done >= len(steps):
        return _text(samples.SUMMARY)
    thought, command, _ = steps[done]
    return _tool_call(done + 1, thought, "shell", command=command)


def _text(text: str) -> JsonObject:
    return {"role": "assistant", "content": text}


def _tool_call(number: int, thought: str, tool: str, **arguments: str) -> JsonObject:
    call = {"id": f"call_{number}", "type": "function", "function": {"name": tool, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": None, "reasoning_content": thought, "tool_calls": [call]}


def _failure(status: int, message: str) -> web.Response:
    return web.json_response({"error": {"message": message}}, status=status)


def _search(query: str) -> web.Response:
    page = {"title": query.capitalize(), "url": "https://post.example/help"}
    found = [page | {"content": text} for known, text in samples.SEARCHES.values() if known == query]
    return web.json_response({"results": found})


def _mcp(request: JsonObject) -> web.Response:
    result: JsonObject
    if request.get("method") == "tools/list":
        result = {"tools": [{"name": samples.LOOKUP["name"], "inputSchema": {"type": "object"}}]}
    else:
        is_known = request.get("params") == samples.LOOKUP
        text = samples.LOOKED_UP if is_known else "No page matches."
        result = {"content": [{"type": "text", "text": text}], "isError": not is_known}
    return web.json_response({"jsonrpc": "2.0", "id": request.get("id"), "result": result})


def _tokens(value: object) -> int:
    return len(json.dumps(value)) // BYTES_PER_TOKEN
