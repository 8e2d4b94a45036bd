"""A scripted model in each protocol, and the official SDKs as its clients."""

import json

import anthropic
import httpx2
import openai

from counterfoil.wire.registry import get_registry
from tests.support.gateway import ADMIN_KEY, NO_CERTIFICATES
from tests.support.samples import HELLO, completion, message, response

SEARCH_KEY = "made-up-search-key-77c1e0b94a"
PAGES = [
    {"title": "Tides", "url": "https://sea.example/tides", "content": "High water at noon.", "publishedDate": "2026"},
    {"title": "Moon", "url": "https://www.sky.example/moon", "content": "It pulls."},
]
ANSWER = "At noon: https://sea.example/tides."
SCHEMA = {"type": "object", "properties": {}}


def search(query="tides", name="web_search"):
    return name, {"query": query}


def reply_of(path, number, text, *calls):
    calls = [(f"call_{number}_{place}", *call) for place, call in enumerate(calls)]
    if "/messages" in path:
        content = [{"type": "text", "text": text}] if text else []
        content += [{"type": "tool_use", "id": id, "name": name, "input": given} for id, name, given in calls]
        return message(id=f"msg_{number}", content=content, stop_reason="tool_use" if calls else "end_turn")
    calls = [(id, {"name": name, "arguments": json.dumps(given)}) for id, name, given in calls]
    if "/responses" in path:
        reply = response(f"resp_{number}")
        reply["output"][0]["content"][0]["text"] = text
        items = [{"type": "function_call", "id": f"fc_{id}", "call_id": id, **call} for id, call in calls]
        return reply | {"output": reply["output"][: bool(text)] + items}
    reply = completion(text=text) | {"id": f"chatcmpl-{number}"}
    if calls:
        [choice] = reply["choices"]
        choice["message"]["tool_calls"] = [{"id": id, "type": "function", "function": call} for id, call in calls]
        choice["finish_reason"] = "tool_calls"
    return reply


def plays(provider, *rounds):
    """Each round is a text and its calls. The last is repeated for ever."""

    def script(exchange):
        number = len(provider.received)
        reply = reply_of(exchange.path, number, *rounds[min(number, len(rounds)) - 1])
        if exchange.json.get("stream"):
            return exchange.stream(get_registry().protocol_at(exchange.path).restream(reply, exchange.json))
        return exchange.reply(reply)

    provider.script = script
    return script


class Client:
    sdk, base = openai.OpenAI, "/v1"

    def __init__(self, gateway, streams, key=ADMIN_KEY):
        self.streams, self.events = streams, []
        http = httpx2.Client(trust_env=False, verify=NO_CERTIFICATES, event_hooks={"response": [self._note]})
        self.api = self.sdk(base_url=gateway.url + self.base, api_key=key, max_retries=0, http_client=http)

    def _note(self, reply):
        self.request_id = reply.headers["x-request-id"]

    def _send(self, resource, final, request):
        if not self.streams:
            return resource.create(**request).to_dict()
        with resource.stream(**request) as stream:
            self.events = list(stream)
            return getattr(stream, final)().to_dict(warnings=False)


class Messages(Client):
    sdk, base, forced = anthropic.Anthropic, "", {"type": "tool", "name": "web_search"}

    def ask(self, own=(), tool=None, **fields):
        tools = [{"type": "web_search_20250305", "name": "web_search", **(tool or {})}]
        tools += [{"name": name, "input_schema": SCHEMA} for name in own]
        request = {"model": "m", "max_tokens": 20, "messages": HELLO, "tools": tools} | fields
        reply = self._send(self.api.messages, "get_final_message", request)
        self.texts = [block["text"] for block in reply["content"] if block["type"] == "text"]
        self.calls = [block["name"] for block in reply["content"] if block["type"] == "tool_use"]
        self.tokens = reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]
        return reply


class Responses(Client):
    forced = {"type": "web_search_preview"}  # noqa: RUF012

    def ask(self, own=(), tool=None, **fields):
        tools = [{"type": "web_search", **(tool or {})}]
        tools += [{"type": "function", "name": name, "parameters": SCHEMA} for name in own]
        request = {"model": "m", "max_output_tokens": 20, "input": "Hello", "tools": tools} | fields
        reply = self._send(self.api.responses, "get_final_response", request)
        self.texts = [item["content"][0]["text"] for item in reply["output"] if item["type"] == "message"]
        self.calls = [item["name"] for item in reply["output"] if item["type"] == "function_call"]
        self.tokens = reply["usage"]["input_tokens"], reply["usage"]["output_tokens"]
        return reply


class Chat(Client):
    forced = "required"

    def ask(self, own=(), tool=None, **fields):
        request = {"model": "m", "max_tokens": 20, "messages": HELLO, "web_search_options": tool or {}} | fields
        if own:
            functions = [{"name": name, "parameters": SCHEMA, "strict": True} for name in own]
            request["tools"] = [{"type": "function", "function": function} for function in functions]
        if self.streams:
            request["stream_options"] = {"include_usage": True}
        reply = self._send(self.api.chat.completions, "get_final_completion", request)
        said = reply["choices"][0]["message"]
        self.texts = said["content"].split("\n\n") if said.get("content") else []
        self.calls = [call["function"]["name"] for call in said.get("tool_calls") or ()]
        self.tokens = reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]
        return reply
