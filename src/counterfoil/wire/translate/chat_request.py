"""Builds a request for a Chat provider, whichever protocol the client spoke."""

from dataclasses import dataclass, field
from types import MappingProxyType

from counterfoil.wire.jsontext import JsonObject
from counterfoil.wire.translate import reasoning_state
from counterfoil.wire.translate.fields import FieldReader
from counterfoil.wire.translate.tool_map import Tool, ToolMap, sanitize
from counterfoil.wire.translation import TargetModel, TranslationNotes

Parts = list[JsonObject]
_NEAREST_COMMON_EFFORT = MappingProxyType({"minimal": "low", "xhigh": "high", "max": "high"})


@dataclass(slots=True)
class _Turn:
    role: str
    parts: Parts = field(default_factory=list)
    calls: list[JsonObject] = field(default_factory=list)
    results: dict[str, Parts] = field(default_factory=dict)
    thoughts: list[tuple[str, JsonObject]] = field(default_factory=list)


class Conversation:
    """Builds Chat messages in an order that strict providers accept: each tool call is followed by its result."""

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
        """Return a call's tool message. It can hold only text, so images and documents are added to `files`."""
        if (parts := turn.results.get(call["id"])) is None:
            self._notes.changed("a tool call without a result was given one")
            parts = [text_part("The call gave no result.")]
        if (longest := self._target.profile.max_tool_call_id_length) and len(call["id"]) > longest:
            call["id"] = sanitize(call["id"], longest)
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
    """Return one string where that loses nothing, since some servers accept no list."""
    if any(part.keys() != {"type", "text"} for part in parts):
        return parts
    # An answer is cut into blocks in mid-sentence, at each citation.
    return ("" if role == "assistant" else "\n\n").join(part["text"] for part in parts)


class ChatBody:
    """A Chat request under construction: its messages, tools and settings."""

    def __init__(self, request: FieldReader, target: TargetModel) -> None:
        self.request = request
        self.target = target
        self.notes = request.notes
        self.tool_map = ToolMap()
        self.conversation = Conversation(target, request.notes)
        self.settings = request.copy("temperature", "top_p")

    def limit_output(self, name: str) -> None:
        if (limit := self.request.count(name)) is not None:
            self.settings[self.target.profile.chat_limit_field] = self.target.clamp_limit(limit, self.notes)

    def set_effort(self, effort: str) -> None:
        if not effort:
            return
        if not self.target.takes_effort:
            self.notes.left_out("reasoning effort")
            return
        if not self.target.profile.has_extended_efforts and effort in _NEAREST_COMMON_EFFORT:
            self.notes.changed(f"reasoning effort {effort} became {_NEAREST_COMMON_EFFORT[effort]}")
            effort = _NEAREST_COMMON_EFFORT[effort]
        self.settings["reasoning_effort"] = effort
        refuses_sampling = effort != "none" and not self.target.profile.takes_sampling_with_effort
        for name in ("temperature", "top_p"):
            if refuses_sampling and self.settings.pop(name, None) is not None:
                self.notes.left_out(name)

    def choose(self, mode: str, parallel: bool | None) -> None:
        """Set the tool choice, unless there are no tools: providers refuse it then."""
        if not self.tool_map.offered:
            if mode == "required":
                raise self.request.untranslatable("tool_choice", "it needs a tool that the provider lacks")
            return
        if mode not in ("", "auto"):
            self.settings["tool_choice"] = mode
        if parallel is False:
            self.settings["parallel_tool_calls"] = False

    def force(self, tool: Tool) -> None:
        if (name := self.tool_map.function_name(tool)) not in self.tool_map.offered:
            raise self.request.untranslatable("tool_choice", "it needs a tool that the provider lacks")
        self.settings["tool_choice"] = {"type": "function", "function": {"name": name}}

    def finished(self) -> JsonObject:
        body = {"model": self.target.model, "messages": self.conversation.messages()} | self.settings
        if self.tool_map.offered:
            body["tools"] = list(self.tool_map.offered.values())
        if self.request.flag("stream"):
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body
