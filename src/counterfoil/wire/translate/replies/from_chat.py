"""Reads a Chat provider's answer, with each provider's quirks, and hands it to a writer."""

from types import MappingProxyType

from counterfoil.core.usage import Usage
from counterfoil.wire.jsontext import JsonObject, as_object, as_objects, as_text
from counterfoil.wire.translate import reasoning_state
from counterfoil.wire.translate.replies.base import Ending, Writer
from counterfoil.wire.translate.replies.chat_calls import Calls
from counterfoil.wire.translate.replies.chat_reasoning import Reasoning
from counterfoil.wire.translate.replies.failure import Failure
from counterfoil.wire.translation import TranslationNotes, label

_LABELS = ("id", "object", "created", "model", "system_fingerprint", "service_tier", "obfuscation", "p", "x_groq")
_OF_REPLY = frozenset({*_LABELS, "choices", "usage", "error"})
_OF_CHOICE = frozenset({"index", "delta", "message", "finish_reason", "native_finish_reason", "stop_reason", "error"})
_OF_MESSAGE = frozenset(
    {"role", "channel", "content", "refusal", "annotations", "tool_calls", "function_call", "reasoning_details"}
    | {*reasoning_state.TEXT_FIELDS, *reasoning_state.SIGNATURE_FIELDS}
)
_EARLY_ENDINGS: MappingProxyType[str, Ending] = MappingProxyType(
    {"length": "length", "model_length": "length", "content_filter": "content_filter"}
)
_USUAL_ENDINGS = ("", "stop", "eos", "tool_calls", "function_call")


class ChatReader:
    def __init__(self, writer: Writer, model: str, notes: TranslationNotes) -> None:
        self.out = writer.out
        self._writer = writer
        self._model = model
        self._notes = notes
        self._reasoning = Reasoning(writer, model)
        self._calls = Calls(writer, self._reasoning, notes)
        self._has_begun = self._has_spoken = False
        self._finish_reason = self._stop_sequence = ""

    @property
    def is_holding(self) -> bool:
        return self._calls.is_holding or self._writer.is_holding

    def read_event(self, event: JsonObject) -> None:
        self._read(event, "delta")

    def read_reply(self, reply: JsonObject) -> None:
        self._read(reply, "message")

    def finish(self, usage: Usage) -> None:
        self._begin("")
        self._calls.finish()
        # Clients take the last block for the answer, and only a tool call needs its signatures back.
        if self._calls or self._reasoning.is_open:
            self._reasoning.close()
        elif self._reasoning.has_state:
            self._notes.left_out("reasoning signatures that followed the answer")
        reason = self._finish_reason
        if reason not in _EARLY_ENDINGS and reason not in _USUAL_ENDINGS:
            self._notes.left_out(f"reply.finish_reason {label(reason)}")
        ending = _EARLY_ENDINGS.get(reason, "tool_calls" if self._calls else "stop")
        self._writer.finish(ending, self._stop_sequence, usage)

    def fail(self, failure: Failure, usage: Usage | None) -> None:
        self._writer.fail(failure, usage)

    def _begin(self, model: str) -> None:
        if not self._has_begun:
            self._has_begun = True
            self._writer.begin(model or self._model)

    def _read(self, reply: JsonObject, content: str) -> None:
        self._notes.others(reply, _OF_REPLY, "reply")
        for place, choice in enumerate(as_objects(reply.get("choices"))):
            if place:
                self._notes.left_out("reply.choices after the first")
                break
            self._begin(as_text(reply.get("model")))
            self._notes.others(choice, _OF_CHOICE, "reply.choices[]")
            self._read_message(as_object(choice.get(content)), is_whole=content == "message")
            self._finish_reason = as_text(choice.get("finish_reason")) or self._finish_reason
            self._stop_sequence = as_text(choice.get("stop_reason")) or self._stop_sequence  # vLLM's

    def _read_message(self, message: JsonObject, *, is_whole: bool) -> None:
        self._notes.others(message, _OF_MESSAGE, "reply.message")
        self._reasoning.read(message)
        content = message.get("content")
        self._say(as_text(content))
        for part in as_objects(content):
            if part.get("type") == "text":
                self._say(as_text(part.get("text")))
            elif part.get("type") == "thinking":
                pieces = as_objects(part.get("thinking"))
                self._reasoning.think("content", "".join(as_text(piece.get("text")) for piece in pieces))
            else:
                self._notes.left_out(f"reply.message.content[] of type {label(part.get('type'))}")
        if refusal := as_text(message.get("refusal")):
            self._reasoning.close()
            self._writer.refusal(refusal)
        for annotation in as_objects(message.get("annotations")):
            self._writer.cite(annotation)
        calls = as_objects(message.get("tool_calls"))
        if not calls and (function := as_object(message.get("function_call"))) and any(function.values()):
            calls = [{"function": function}]
        for place, call in enumerate(calls):
            self._calls.read(call | {"index": place} if is_whole else call)

    def _say(self, text: str) -> None:
        if text:
            self._calls.interrupt()
            # A signature alone must not cut the text in two.
            if self._reasoning.is_open or not self._has_spoken:
                self._reasoning.close()
            self._has_spoken = True
            self._writer.text(text)
