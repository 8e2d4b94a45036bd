"""Passes on a Chat provider's reasoning text, and gathers what the provider will want back."""

from counterfoil.wire.jsontext import JsonObject, as_objects, as_text
from counterfoil.wire.translate import reasoning_state
from counterfoil.wire.translate.replies.base import Writer


class Reasoning:
    def __init__(self, writer: Writer, model: str) -> None:
        self._writer = writer
        self._model = model
        self._state: JsonObject = {}

    @property
    def is_open(self) -> bool:
        return "field" in self._state

    @property
    def has_state(self) -> bool:
        return bool(self._state)

    def read(self, message: JsonObject) -> None:
        if details := as_objects(message.get("reasoning_details")):
            self._state.setdefault("details", []).extend(details)
        if signatures := reasoning_state.signatures(message):
            self._state["message"] = signatures
        # Providers that fill several of these fields put the same text in each.
        for field in reasoning_state.TEXT_FIELDS:
            if text := as_text(message.get(field)):
                self.think(field, text)
                return
        if self._state.get("field") not in reasoning_state.TEXT_FIELDS:
            for detail in details:
                self.think("reasoning_details", as_text(detail.get("text") or detail.get("summary")))

    def think(self, field: str, text: str) -> None:
        if text:
            self._state.setdefault("field", field)
            self._writer.think(text)

    def sign(self, call_id: str, signatures: JsonObject) -> None:
        if signatures:
            self._state.setdefault("calls", {})[call_id] = signatures

    def close(self) -> None:
        state, self._state = self._state, {}
        if "details" in state:
            state["details"] = reasoning_state.joined(state["details"])
        if state:
            self._writer.end_thought(reasoning_state.seal(self._model, state))
