"""What every request for a Chat provider has, whichever protocol it came in."""

from types import MappingProxyType

from counterfoil.wire.jsontext import JsonObject
from counterfoil.wire.translate.requests.conversation import Conversation
from counterfoil.wire.translate.requests.fields import FieldReader
from counterfoil.wire.translate.tool_map import Tool, ToolMap
from counterfoil.wire.translation import TargetModel

_NEAREST_COMMON_EFFORT = MappingProxyType({"minimal": "low", "xhigh": "high", "max": "high"})


class ChatBody:
    def __init__(self, request: FieldReader, target: TargetModel) -> None:
        self.request = request
        self.target = target
        self.notes = request.notes
        self.toolbox = ToolMap()
        self.conversation = Conversation(target, request.notes)
        self.settings = request.copy("temperature", "top_p")

    def limit_output(self, name: str) -> None:
        if (limit := self.request.count(name)) is not None:
            self.settings[self.target.profile.chat_limit_field] = self.target.fitted(limit, self.notes)

    def set_effort(self, effort: str) -> None:
        if not effort:
            return
        if not self.target.takes_effort:
            self.notes.left_out("reasoning effort")
            return
        if not self.target.profile.takes_all_efforts and effort in _NEAREST_COMMON_EFFORT:
            self.notes.changed(f"reasoning effort {effort} became {_NEAREST_COMMON_EFFORT[effort]}")
            effort = _NEAREST_COMMON_EFFORT[effort]
        self.settings["reasoning_effort"] = effort
        refuses_sampling = effort != "none" and not self.target.profile.takes_sampling_with_effort
        for name in ("temperature", "top_p"):
            if refuses_sampling and self.settings.pop(name, None) is not None:
                self.notes.left_out(name)

    def choose(self, mode: str, parallel: bool | None) -> None:
        """Providers refuse these settings in a request without tools."""
        if not self.toolbox.offered:
            if mode == "required":
                raise self.request.untranslatable("tool_choice", "it needs a tool that the provider lacks")
            return
        if mode not in ("", "auto"):
            self.settings["tool_choice"] = mode
        if parallel is False:
            self.settings["parallel_tool_calls"] = False

    def force(self, tool: Tool) -> None:
        if (name := self.toolbox.name_of(tool)) not in self.toolbox.offered:
            raise self.request.untranslatable("tool_choice", "it needs a tool that the provider lacks")
        self.settings["tool_choice"] = {"type": "function", "function": {"name": name}}

    def finished(self) -> JsonObject:
        body = {"model": self.target.model, "messages": self.conversation.messages()} | self.settings
        if self.toolbox.offered:
            body["tools"] = list(self.toolbox.offered.values())
        if self.request.flag("stream"):
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        return body
