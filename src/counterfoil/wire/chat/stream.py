"""Converts between a chat completion and its chunks."""

from counterfoil.wire import jsontext, sse
from counterfoil.wire.jsontext import JsonObject, as_count, as_object, as_objects, without
from counterfoil.wire.stream import GrowingText, append_items, append_text, join_texts

_PADDING = ("obfuscation", "p")
_TEXT_FIELDS = frozenset(
    {"content", "refusal", "reasoning", "reasoning_content", "arguments", "text", "summary", "transcript", "data"}
)


class ChatAccumulator:
    """Builds a chat completion from its chunks."""

    def __init__(self) -> None:
        self._response: JsonObject = {}
        self._choices: dict[int, _Choice] = {}

    def add(self, event: JsonObject) -> None:
        if self._response.get("system_fingerprint") == "":
            del self._response["system_fingerprint"]  # as in OpenAI's SDK, an empty one lasts only while it is repeated
        for name, value in event.items():
            if name == "choices":
                for choice in as_objects(value):
                    index = as_count(choice.get("index")) or 0
                    if index not in self._choices:
                        self._choices[index] = _Choice(index)
                    self._choices[index].add(choice)
            elif name == "usage":
                self._response[name] = value or self._response.get(name)
            elif name == "x_groq":
                self._response[name] = as_object(self._response.get(name)) | as_object(value)
            elif not self._response.get(name) and name not in _PADDING:
                self._response[name] = value

    def result(self) -> JsonObject | None:
        if not self._response and not self._choices:
            return None
        choices = [self._choices[index].result() for index in sorted(self._choices)]
        response = self._response | {"object": "chat.completion", "choices": choices}
        if not response.get("usage") and (usage := as_object(response.get("x_groq")).get("usage")):
            response["usage"] = usage
        return response


class _Choice:
    def __init__(self, index: int) -> None:
        self._fields: JsonObject = {"index": index, "finish_reason": None}
        self._message: JsonObject = {"role": "assistant", "content": None}
        self._parts: list[JsonObject] = []
        self._tool_calls: list[JsonObject] = []
        self._tool_call_at: dict[int | None, JsonObject] = {}

    def add(self, choice: JsonObject) -> None:
        for name, value in choice.items():
            if name == "delta":
                self._add_delta(as_object(value))
            elif name == "logprobs" and isinstance(value, dict):
                _merge(self._fields, {name: value})
            elif name != "message" and (value or name not in self._fields):
                self._fields[name] = value

    def result(self) -> JsonObject:
        message = self._message.copy()
        if self._parts:
            message["content"] = self._parts
        if self._tool_calls:
            message["tool_calls"] = self._tool_calls
        choice: JsonObject = join_texts(self._fields | {"message": message})
        return choice

    def _add_delta(self, delta: JsonObject) -> None:
        for name, value in delta.items():
            if name == "tool_calls":
                for call in as_objects(value):
                    self._add_tool_call(call)
            elif name == "content" and (self._parts or isinstance(value, list)):
                self._add_parts(value)
            else:
                _merge_field(self._message, name, value)

    def _add_tool_call(self, delta: JsonObject) -> None:
        index = as_count(delta.get("index"))
        call = self._tool_call_at.get(index)
        # Some providers give every call the same index, or none. A new id is a new call.
        if call is None or (delta.get("id") and call.get("id") and delta["id"] != call["id"]):
            call = self._tool_call_at[index] = {}
            self._tool_calls.append(call)
        _merge(call, without(delta, "index"))

    def _add_parts(self, content: object) -> None:
        """Add content from Mistral, which switches between a list of parts and a string."""
        if not self._parts and (earlier := join_texts(self._message["content"])):
            self._parts.append({"type": "text", "text": earlier})
        parts = [{"type": "text", "text": content}] if content and isinstance(content, str) else as_objects(content)
        _merge_runs(self._parts, parts, alike="type")


def _merge(parent: JsonObject, delta: JsonObject) -> None:
    for name, value in delta.items():
        _merge_field(parent, name, value)


def _merge_field(parent: JsonObject, name: str, value: object) -> None:
    """Append to text and lists. Set anything else only once, since providers repeat roles, ids and names."""
    current = parent.get(name)
    if isinstance(value, str) and name in _TEXT_FIELDS:
        append_text(parent, name, value)
    elif isinstance(value, dict):
        if not isinstance(current, dict):
            current = parent[name] = {}
        _merge(current, value)
    elif isinstance(value, list):
        if name in ("reasoning_details", "thinking"):
            append_items(parent, name, [])
            _merge_runs(parent[name], as_objects(value), alike="index" if name == "reasoning_details" else "type")
        else:
            append_items(parent, name, value)
    elif current is None or (not current and not isinstance(current, GrowingText) and value is not None):
        parent[name] = value


def _merge_runs(items: list[JsonObject], deltas: list[JsonObject], alike: str) -> None:
    """Merge each delta into the last item if both have the same type and `alike` field, and else append it."""
    for delta in deltas:
        last = items[-1] if items else {}
        if alike not in delta or any(delta.get(name) != last.get(name) for name in (alike, "type")):
            items.append(last := {})
        _merge(last, delta)


def _to_chunks(response: JsonObject, wants_usage: bool) -> list[JsonObject]:
    common = without(response, "choices", "usage", "error") | {"object": "chat.completion.chunk"}
    found = []
    for position, choice in enumerate(as_objects(response.get("choices"))):
        delta = {"role": "assistant"} | as_object(choice.get("message"))
        if calls := as_objects(delta.get("tool_calls")):
            delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(calls)]
        start = {"index": choice.get("index", position), "logprobs": choice.get("logprobs"), "finish_reason": None}
        found.append(common | {"choices": [start | {"delta": delta}]})
        found.append(common | {"choices": [start | without(choice, "message") | {"delta": {}, "logprobs": None}]})
    # A client that has not asked for usage expects a choice in every chunk.
    if not found or (wants_usage and response.get("usage")):
        found.append(common | {"choices": []})
    found[-1] |= {name: response[name] for name in ("usage", "error") if response.get(name)}
    return found


def restream(response: JsonObject, request: JsonObject) -> list[bytes]:
    """Return the events of a stream that would have given this completion."""
    wants_usage = as_object(request.get("stream_options")).get("include_usage") is True
    return [*(sse.event(jsontext.dumps(chunk)) for chunk in _to_chunks(response, wants_usage)), sse.event(b"[DONE]")]
