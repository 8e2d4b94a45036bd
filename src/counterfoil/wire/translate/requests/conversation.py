"""Builds Chat messages in an order that strict providers take: each tool call is followed at once by its result."""

from dataclasses import dataclass, field

from counterfoil.wire.jsontext import JsonObject
from counterfoil.wire.translate import reasoning_state
from counterfoil.wire.translate.tool_map import plain
from counterfoil.wire.translation import TargetModel, TranslationNotes

Parts = list[JsonObject]


@dataclass(slots=True)
class _Turn:
    role: str
    parts: Parts = field(default_factory=list)
    calls: list[JsonObject] = field(default_factory=list)
    results: dict[str, Parts] = field(default_factory=dict)
    thoughts: list[tuple[str, JsonObject]] = field(default_factory=list)


class Conversation:
    def __init__(self, target: TargetModel, notes: TranslationNotes) -> None:
        self._target = target
        self._notes = notes
        self._turns: list[_Turn] = []
        self._awaited: dict[str, _Turn] = {}

    def say(self, role: str, parts: Parts) -> None:
        if not (parts := [part for part in parts if part.get("text") != ""]):
            return
        has_begun = bool(self._turns) and self._turns[-1].role != "system"
        if role == "system" and has_begun and not self._target.profile.takes_late_system_messages:
            self._notes.changed("a later system message became user text")
            role, parts = "user", [text_part("<system>"), *parts, text_part("</system>")]
        if role != "user" and any(part["type"] != "text" for part in parts):
            self._notes.changed(f"files of the {role} role moved to a user message")
            self._turn(role).parts += [part for part in parts if part["type"] == "text"]
            role, parts = "user", [part for part in parts if part["type"] != "text"]
        self._turn(role).parts += parts

    def think(self, text: str, sealed: str) -> None:
        if (state := reasoning_state.unseal(sealed, self._target.model)) is None:
            self._notes.left_out("reasoning of another model")
        else:
            self._turn("assistant").thoughts.append((text, state))

    def call(self, call_id: str, name: str, arguments: str) -> None:
        turn = self._awaited[call_id] = self._turn("assistant")
        turn.calls.append({"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}})

    def result(self, call_id: str, parts: Parts) -> None:
        if turn := self._awaited.pop(call_id, None):
            turn.results[call_id] = parts
        else:
            self._notes.changed("a tool result without a call became user text")
            self.say("user", [text_part("Result of a tool call:"), *parts])

    def messages(self) -> list[JsonObject]:
        messages: list[JsonObject] = []
        files: Parts = []
        for turn in self._turns:
            if files and turn.role != "user":
                messages.append({"role": "user", "content": files})
            parts = files + turn.parts if turn.role == "user" else turn.parts
            files = []
            if not (parts or turn.calls):
                self._notes.left_out("a turn without text or tool calls")
                continue
            message: JsonObject = {"role": turn.role, "content": _content(parts, turn.role) if parts else None}
            if turn.calls:
                message["tool_calls"] = turn.calls
            reasoning_state.restore(message, turn.thoughts)
            messages += [message, *(self._answer(call, turn, files) for call in turn.calls)]
        return [*messages, {"role": "user", "content": files}] if files else messages

    def _answer(self, call: JsonObject, turn: _Turn, files: Parts) -> JsonObject:
        """A tool message holds text only, so images and documents are added to `files`, for the next message."""
        if (parts := turn.results.get(call["id"])) is None:
            self._notes.changed("a tool call without a result was given one")
            parts = [text_part("The call gave no result.")]
        if (longest := self._target.profile.max_tool_call_id_length) and len(call["id"]) > longest:
            call["id"] = plain(call["id"], longest)
        texts = [part for part in parts if part["type"] == "text"]
        if len(texts) < len(parts):
            self._notes.changed("files of a tool result moved to a user message")
            files += [text_part(f"From tool call {call['id']}:"), *(part for part in parts if part["type"] != "text")]
            texts.append(text_part("The attachments follow in the next user message."))
        return {"role": "tool", "tool_call_id": call["id"], "content": _content(texts, "tool")}

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role or self._turns[-1].results:
            self._turns.append(_Turn(role))
        return self._turns[-1]


def text_part(text: str) -> JsonObject:
    return {"type": "text", "text": text}


def _content(parts: Parts, role: str) -> str | Parts:
    """One string where that loses nothing, since some servers take no list."""
    if any(part.keys() != {"type", "text"} for part in parts):
        return parts
    # An answer is cut into blocks in mid-sentence, at each citation.
    return ("" if role == "assistant" else "\n\n").join(part["text"] for part in parts)
