"""Puts a Chat provider's tool calls one after another, as the other protocols have them.

A call streams as it comes. One that starts while another is unfinished waits for the end of the answer.
"""

from collections import deque
from dataclasses import dataclass, field

from counterfoil.wire.jsontext import JsonObject, as_count, as_json, as_object, as_text
from counterfoil.wire.translate import reasoning_state
from counterfoil.wire.translate.replies.base import Writer, new_id
from counterfoil.wire.translate.replies.chat_reasoning import Reasoning
from counterfoil.wire.translate.tool_map import parsed_object
from counterfoil.wire.translation import TranslationNotes


@dataclass(slots=True)
class _Call:
    given_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    signatures: JsonObject = field(default_factory=dict)
    id: str = ""  # set once the client has heard of it

    def is_whole(self) -> bool:
        return parsed_object("".join(self.pieces)) is not None


class Calls:
    def __init__(self, writer: Writer, reasoning: Reasoning, notes: TranslationNotes) -> None:
        self._writer = writer
        self._reasoning = reasoning
        self._notes = notes
        self._at_index: dict[int | None, _Call] = {}
        self._with_id: dict[tuple[int | None, str], _Call] = {}
        self._latest: _Call | None = None
        self._open: _Call | None = None
        self._waiting: deque[_Call] = deque()
        self._used_ids: set[str] = set()
        self._is_interleaved = False

    def __bool__(self) -> bool:
        return bool(self._used_ids)

    @property
    def is_holding(self) -> bool:
        return bool(self._waiting)

    def read(self, delta: JsonObject) -> None:
        function = as_object(delta.get("function"))
        name, given = as_text(function.get("name")), function.get("arguments")
        piece = "" if given is None else given if isinstance(given, str) else as_json(given)
        call = self._latest = self._find(as_count(delta.get("index")), as_text(delta.get("id")), name, piece)
        call.name = call.name or name
        if call.id:
            self._reasoning.sign(call.id, reasoning_state.signatures(delta))
        else:
            call.signatures |= reasoning_state.signatures(delta)
        if piece and (call.pieces or piece.strip() not in ("", "null")):
            call.pieces.append(piece)
            if call is self._open:
                self._writer.arguments(piece)
            elif call.id and piece.strip():
                self._notes.left_out("text after a tool call's whole arguments")
        if self._waiting and self._waiting[0].name:
            self.interrupt()
            if self._open is None:
                self._begin(self._waiting.popleft())

    def interrupt(self) -> None:
        """Something else has come. The open call ends here if its arguments are whole."""
        if self._open and not self._is_interleaved:
            if self._open.is_whole():
                self._end()
            else:
                self._is_interleaved = True

    def finish(self) -> None:
        self._end()
        while self._waiting:
            if (call := self._waiting.popleft()).name:
                self._begin(call)
                self._end()
            else:
                self._notes.left_out("a tool call without a name")

    def _find(self, index: int | None, given_id: str, name: str, piece: str) -> _Call:
        """Some providers give every call the same index, or none, and some give no id."""
        call = self._with_id.get((index, given_id)) or (self._latest if index is None else self._at_index.get(index))
        if call is None:
            is_new = True
        elif given_id and call.given_id and given_id != call.given_id:
            is_new = bool(name)
        else:
            starts_again = piece.startswith("{") and bool(call.pieces) and call.pieces[-1].rstrip().endswith("}")
            is_new = bool(name and call.name) and (name != call.name or (starts_again and call.is_whole()))
        if call is None or is_new:
            self._waiting.append(call := _Call())
        self._at_index[index] = call
        if given_id:
            call.given_id = call.given_id or given_id
            self._with_id[index, given_id] = call
        return call

    def _begin(self, call: _Call) -> None:
        call.id = call.given_id if call.given_id and call.given_id not in self._used_ids else new_id("call")
        self._used_ids.add(call.id)
        self._open = call
        self._reasoning.sign(call.id, call.signatures)
        self._reasoning.close()
        self._writer.begin_call(call.id, call.name)
        if call.pieces:
            self._writer.arguments("".join(call.pieces))

    def _end(self) -> None:
        if call := self._open:
            if not call.pieces:
                self._writer.arguments("{}")
            self._writer.end_call("".join(call.pieces) or "{}")
            self._open = None
