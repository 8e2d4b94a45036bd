"""Translates a Messages provider's response for a Chat client."""

import time
from dataclasses import dataclass, field
from types import MappingProxyType

from counterfoil.core.usage import Usage
from counterfoil.wire.jsontext import JsonObject, as_count, as_json, as_object, as_objects, as_text
from counterfoil.wire.messages import stream
from counterfoil.wire.translate.chat_via_messages_request import CLAUDE_FORMAT
from counterfoil.wire.translate.response import Failure, new_id
from counterfoil.wire.translation import TranslationNotes, label

_FINISH_REASONS = MappingProxyType(
    dict.fromkeys(("", "end_turn", "stop_sequence"), "stop")
    | dict.fromkeys(("max_tokens", "model_context_window_exceeded"), "length")
    | {"tool_use": "tool_calls", "refusal": "content_filter"}
)
_MESSAGE_FIELDS = frozenset({"id", "type", "role", "model", "content", "usage", "stop_reason", "stop_details"})


@dataclass(slots=True)
class _Block:
    start: JsonObject
    call_index: int | None = None
    fragments: list[str] = field(default_factory=list)
    signature: str = ""


class MessagesReader:
    """Reads a message or its events, and writes Chat chunks."""

    is_holding = False

    def __init__(self, model: str, notes: TranslationNotes, *, wants_usage: bool) -> None:
        self.out: list[JsonObject] = []
        self._notes = notes
        self._wants_usage = wants_usage
        self._common: JsonObject = {"id": new_id("chatcmpl"), "object": "chat.completion.chunk", "model": model}
        self._common["created"] = int(time.time())
        self._blocks: dict[int | None, _Block] = {}
        self._calls = self._details = 0
        self._stop_reason = self._refusal = ""
        self._has_begun = False

    def read_response(self, response: JsonObject) -> None:
        self._wants_usage = True
        if not response.get("error") or response.get("content"):
            for event in stream.to_events(response):
                self.read_event(event)

    def read_event(self, event: JsonObject) -> None:
        index = as_count(event.get("index"))
        match event.get("type"):
            case "message_start":
                message = as_object(event.get("message"))
                self._common |= {name: message[name] for name in ("id", "model") if as_text(message.get(name))}
                self._read_ending(message)
                self._emit({"content": None})
                for block in as_objects(message.get("content")):
                    self._stop(self._start(block))
            case "content_block_start":
                self._blocks[index] = self._start(as_object(event.get("content_block")))
            case "content_block_delta" if index in self._blocks:
                self._add(self._blocks[index], as_object(event.get("delta")))
            case "content_block_stop" if index in self._blocks:
                self._stop(self._blocks.pop(index))
            case "message_delta":
                self._read_ending(as_object(event.get("delta")))
                self._notes.note_unknown(event, {"type", "delta", "usage"}, "reply")
            case kind if kind not in ("ping", "message_stop", "error"):
                self._notes.left_out(f"an event of type {label(kind)}")

    def finish(self, usage: Usage) -> None:
        for block in self._blocks.values():
            self._stop(block)
        if self._stop_reason not in _FINISH_REASONS:
            self._notes.changed(f"stop_reason {label(self._stop_reason)} became stop")
        if self._refusal:
            self._emit({"refusal": self._refusal})
        self._emit({}, _FINISH_REASONS.get(self._stop_reason, "stop"))
        if self._wants_usage:
            self.out.append(self._common | {"choices": [], "usage": _usage(usage)})

    def fail(self, failure: Failure, usage: Usage | None) -> None:
        self.out.append(failure.for_openai())

    def _read_ending(self, fields: JsonObject) -> None:
        self._notes.note_unknown(fields, _MESSAGE_FIELDS, "reply")
        self._stop_reason = as_text(fields.get("stop_reason")) or self._stop_reason
        self._refusal = as_text(as_object(fields.get("stop_details")).get("explanation")) or self._refusal

    def _start(self, start: JsonObject) -> _Block:
        block = _Block(start, signature=as_text(start.get("signature")))
        match start.get("type"):
            case "text" | "thinking" as kind:
                self._notes.note_unknown(start, {"type", "text", "thinking", "signature"}, "reply.content[]")
                self._add(block, {"type": f"{kind}_delta", kind: start.get(kind)})
            case "tool_use":
                block.call_index, self._calls = self._calls, self._calls + 1
                call = {"index": block.call_index, "id": as_text(start.get("id")) or new_id("call"), "type": "function"}
                self._emit({"tool_calls": [call | {"function": {"name": as_text(start.get("name")), "arguments": ""}}]})
            case "redacted_thinking":
                self._emit_detail(type="reasoning.encrypted", data=as_text(start.get("data")))
            case kind:
                self._notes.left_out(f"reply.content[] of type {label(kind)}")
        return block

    def _add(self, block: _Block, delta: JsonObject) -> None:
        match delta.get("type"):
            case "text_delta":
                if text := as_text(delta.get("text")):
                    self._emit({"content": text})
            case "thinking_delta":
                if text := as_text(delta.get("thinking")):
                    block.fragments.append(text)
                    self._emit({"reasoning_content": text})
            case "signature_delta":
                block.signature = as_text(delta.get("signature"))
            case "input_json_delta":
                if block.call_index is not None and (text := as_text(delta.get("partial_json"))):
                    block.fragments.append(text)
                    self._emit({"tool_calls": [{"index": block.call_index, "function": {"arguments": text}}]})
            case kind:
                self._notes.left_out(f"a delta of type {label(kind)}")

    def _stop(self, block: _Block) -> None:
        if block.start.get("type") == "thinking":
            # Once and whole, since the OpenAI SDK would join the labels of each fragment too.
            self._emit_detail(type="reasoning.text", text="".join(block.fragments), signature=block.signature)
        elif block.call_index is not None and not block.fragments:
            arguments = as_json(as_object(block.start.get("input")))
            self._add(block, {"type": "input_json_delta", "partial_json": arguments})

    def _emit_detail(self, **detail: str) -> None:
        self._emit({"reasoning_details": [{**detail, "format": CLAUDE_FORMAT, "index": self._details}]})
        self._details += 1

    def _emit(self, delta: JsonObject, finish_reason: str | None = None) -> None:
        if not self._has_begun:
            self._has_begun, delta = True, {"role": "assistant"} | delta
        self.out.append(self._common | {"choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]})


def _usage(usage: Usage) -> JsonObject:
    prompt, completion = usage.prompt_tokens or 0, usage.completion_tokens or 0
    cache = {"cached_tokens": usage.cache_read_tokens or 0, "cache_write_tokens": usage.cache_write_tokens or 0}
    counts: JsonObject = {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}
    if usage.reasoning_tokens is not None:
        counts["completion_tokens_details"] = {"reasoning_tokens": usage.reasoning_tokens}
    return counts | {"prompt_tokens_details": cache}
