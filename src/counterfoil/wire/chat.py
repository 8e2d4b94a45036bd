"""OpenAI's Chat Completions."""

import re

from counterfoil.wire import jsontext, sse
from counterfoil.wire.jsontext import BadJson, JsonObject, as_object, as_objects
from counterfoil.wire.meter import Meter, text_size
from counterfoil.wire.openai_usage import read_cost, read_usage
from counterfoil.wire.request import ModelRequest

_HAS_USAGE = re.compile(rb'"usage"\s*:\s*\{')


class ChatMeter(Meter):
    urgent = (b"[DONE]", b'"error"')

    def read_object(self, reply: JsonObject) -> None:
        self._read(reply, "message")

    def read_event(self, event: JsonObject) -> None:
        self._read(event, "delta")

    def read_done(self) -> None:
        self.complete = self.ended = True
        self.usage_is_final = self.usage is not None

    def find_text(self, event: JsonObject) -> tuple[JsonObject, str] | None:
        event.pop("obfuscation", None)  # OpenAI's padding, which differs in each chunk
        choices = event.get("choices")
        choice = choices[0] if type(choices) is list and len(choices) == 1 else None
        if type(choice) is not dict or choice.get("logprobs"):
            return None
        if type(delta := choice.get("delta")) is not dict or len(delta) != 1:
            return None
        return (delta, "content") if "content" in delta else _find_arguments(delta)

    def _read(self, reply: JsonObject, content: str) -> None:
        choices = as_objects(reply.get("choices"))
        for choice in choices:
            self._count_output(text_size(choice.get(content)))
            if finish_reason := choice.get("finish_reason"):
                self.complete = True
            if choice.get("error") or finish_reason == "error":
                self.failed = True
        if reply.get("error") or reply.get("object") == "error":
            self.failed = True
        reported = reply.get("usage") or ("x_groq" in reply and as_object(reply["x_groq"]).get("usage"))
        if reported or not (self.model and self.response_id):
            self._identify(reply)
        # The last usage counts, never a sum: Perplexity repeats running totals.
        if isinstance(reported, dict):
            self.usage = read_usage(reported) or self.usage
            self.reported_cost = read_cost(reported)
            self.usage_is_final = self.usage is not None and (self.complete or self.failed or not choices)
        elif choices and not self.complete:
            self.usage_is_final = False  # some streams open with a count of zero


def _find_arguments(delta: JsonObject) -> tuple[JsonObject, str] | None:
    match delta.get("tool_calls"):
        case [{"function": dict(function), "index": int()} as call] if len(call) == 2 and len(function) == 1:
            return function, "arguments"
    return None


def ask_for_usage(request: ModelRequest, body: bytes) -> bytes | None:
    """`body` with `stream_options.include_usage` set, or None if it needs no change."""
    if request.get("stream") is not True:
        return None
    if "stream_options" not in request.members:
        return jsontext.add_member(body, "stream_options", {"include_usage": True})
    options = request.get("stream_options")
    if not isinstance(options, dict | None) or as_object(options).get("include_usage") is True:
        return None
    return jsontext.replace_member(body, "stream_options", as_object(options) | {"include_usage": True})


def without_usage_chunk(events: bytes) -> bytes:
    """Takes out the chunk that `ask_for_usage` caused. Usage that rides on a chunk with choices stays."""
    if not _HAS_USAGE.search(events):
        return events
    return b"".join(event for event in sse.split_events(events) if not _is_usage_chunk(event))


def _is_usage_chunk(event: bytes) -> bool:
    try:
        chunk = jsontext.load_object(next(sse.event_data(event), b""))
    except BadJson:
        return False
    return isinstance(chunk.get("usage"), dict) and not chunk.get("choices") and not chunk.get("error")
