"""Meters Chat responses."""

from counterfoil.wire.jsontext import JsonObject, as_object, as_objects
from counterfoil.wire.meter import Meter, read_cost, read_usage, text_size


class ChatMeter(Meter):
    """Reads a chat completion or its chunks, in the variants that compatible providers send."""

    urgent = (b"[DONE]", b'"error"')

    def read_object(self, response: JsonObject) -> None:
        self._read(response, "message")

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

    def _read(self, response: JsonObject, content: str) -> None:
        choices = as_objects(response.get("choices"))
        for choice in choices:
            self.count_output(text_size(choice.get(content)))
            if finish_reason := choice.get("finish_reason"):
                self.complete = True
            if choice.get("error") or finish_reason == "error":
                self.failed = True
        if response.get("error") or response.get("object") == "error":
            self.failed = True
        reported = response.get("usage") or ("x_groq" in response and as_object(response["x_groq"]).get("usage"))
        if reported or not (self.model and self.response_id):
            self.identify(response)
        # The last usage counts, never a sum: Perplexity repeats running totals.
        if isinstance(reported, dict):
            self.usage = read_usage(reported, self.profile) or self.usage
            self.reported_cost = read_cost(reported, self.profile)
            self.usage_is_final = self.usage is not None and (self.complete or self.failed or not choices)
        elif choices and not self.complete:
            self.usage_is_final = False  # some streams open with a count of zero


def _find_arguments(delta: JsonObject) -> tuple[JsonObject, str] | None:
    match delta.get("tool_calls"):
        case [{"function": dict(function), "index": int()} as call] if len(call) == 2 and len(function) == 1:
            return function, "arguments"
    return None
