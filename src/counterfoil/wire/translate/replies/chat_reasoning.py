"""Passes on a Chat provider's reasoning text, and gathers what the provider will want back."""

from counterfoil.wire.jsontext import JsonObject, as_objects, as_text
from counterfoil.wire.translate import thoughts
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
        if signatures := thoughts.signatures(message):
            self._state["message"] = signatures
        # Providers that fill several of these fields put the same text in each.
        for field in thoughts.TEXT_FIELDS:
            if text := as_text(message.get(field)):
                self.think(field, text)
                return
        if self._state.get("field") not in thoughts.TEXT_FIELDS:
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
            state["details"] = thoughts.joined(state["details"])
        if state:
            self._writer.end_thought(thoughts.seal(self._model, state))
