"""Meters Messages responses."""

from types import MappingProxyType

from counterfoil.core.usage import SideUsage, Usage
from counterfoil.profiles.providers import ProviderProfile
from counterfoil.wire.jsontext import MAX_COUNT, JsonObject, as_count, as_object, as_objects, as_text
from counterfoil.wire.meter import Meter, read_cost, text_size

# Iterations of these kinds are billed, but are not in the top-level counts.
_SIDE_ITERATIONS = ("compaction", "advisor_message")
_TEXT_NAMES = MappingProxyType({"text_delta": "text", "thinking_delta": "thinking", "input_json_delta": "partial_json"})


class MessagesMeter(Meter):
    """Reads a message or its events."""

    urgent = (b'"message_stop"', b'"error"')

    def __init__(self, profile: ProviderProfile) -> None:
        super().__init__(profile)
        self._reported: JsonObject = {}

    def read_object(self, response: JsonObject) -> None:
        self.identify(response)
        self._read_usage(response.get("usage"))
        self.count_output(text_size(response.get("content")))
        if response.get("error") or response.get("type") == "error":
            self.failed = True

    def read_event(self, event: JsonObject) -> None:
        match event.get("type"):
            case "content_block_delta":
                self.count_output(text_size(event.get("delta")))
            case "content_block_start":
                block = as_object(event.get("content_block"))
                if block.get("type") == "fallback":
                    self.model = as_text(as_object(block.get("to")).get("model")) or self.model
                self.count_output(len(as_text(block.get("name") or block.get("text"))))
            case "message_start":
                self.read_object(as_object(event.get("message")))
            case "message_delta":
                self._read_usage(event.get("usage"))
                self.usage_is_final = self.usage is not None and bool(event.get("usage"))
            case "message_stop":
                self.complete = self.ended = True
            case kind if kind == "error" or event.get("error"):
                self.failed = True

    def find_text(self, event: JsonObject) -> tuple[JsonObject, str] | None:
        delta = as_object(event.get("delta"))
        if event.get("type") == "content_block_delta" and len(delta) == 2:
            name = _TEXT_NAMES.get(as_text(delta.get("type")))
            return (delta, name) if name else None
        return None

    def _read_usage(self, latest: object) -> None:
        reported = self._reported
        update_usage(reported, latest)
        self.usage = _usage(reported)
        self.reported_cost = read_cost(reported, self.profile)
        self.service_tier = as_text(reported.get("service_tier"))
        self.speed = as_text(reported.get("speed"))
        self.side_usage = [
            SideUsage(iteration["type"], usage, as_text(iteration.get("model")) or None)
            for iteration in as_objects(reported.get("iterations"))
            if iteration.get("type") in _SIDE_ITERATIONS and (usage := _usage(iteration))
        ]


def update_usage(usage: JsonObject, latest: object) -> None:
    """Merge in a stream's latest counts. They are cumulative: later values replace earlier ones."""
    usage.update((name, value) for name, value in as_object(latest).items() if value is not None)


def _usage(reported: JsonObject) -> Usage | None:
    uncached = as_count(reported.get("input_tokens"))
    output = as_count(reported.get("output_tokens"))
    if uncached is None and output is None:
        return None
    read = as_count(reported.get("cache_read_input_tokens"))
    written = as_count(reported.get("cache_creation_input_tokens"))
    return Usage(
        prompt_tokens=min((uncached or 0) + (read or 0) + (written or 0), MAX_COUNT),
        cache_read_tokens=read,
        cache_write_tokens=written,
        cache_write_1h_tokens=as_count(as_object(reported.get("cache_creation")).get("ephemeral_1h_input_tokens")),
        completion_tokens=output,
        reasoning_tokens=as_count(as_object(reported.get("output_tokens_details")).get("thinking_tokens")),
        web_searches=as_count(as_object(reported.get("server_tool_use")).get("web_search_requests")),
    )
