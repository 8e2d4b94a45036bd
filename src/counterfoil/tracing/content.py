"""A call's input and output in one shape for every protocol, out of the bodies that the privacy gate let through."""

from dataclasses import dataclass, field

from counterfoil.records.kept import KeptCall
from counterfoil.records.record import Record
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject, as_json, as_object, as_objects, as_text
from counterfoil.wire.transcript import Turn, reply_turns

_NO_PARAMETERS = frozenset({"model", "messages", "input", "prompt", "system", "instructions", "tools"})
_MAX_PARAMETER = 1024  # bytes
_SPOKEN = {"assistant": "content", "reasoning": "reasoning", "refusal": "refusal"}


@dataclass(slots=True)
class Content:
    input: str | None = None
    output: str | None = None
    parameters: JsonObject = field(default_factory=dict)
    tool_calls: list[Turn] = field(default_factory=list)
    finish_reasons: tuple[str, ...] = ()


def content_of(record: Record) -> Content:
    """A marker that stands for a body, such as the one for its size, is passed on as it is."""
    content = Content()
    if record.bodies is None:
        return content
    if request := record.bodies.request:
        _add_request(content, jsontext.loads(request.whole()), is_conversation=is_conversation(record))
    if response := record.bodies.response:
        _add_reply(content, jsontext.loads(KeptCall(record, bytes, response.whole).reply()))
    return content


def is_conversation(record: Record) -> bool:
    return not record.endpoint.startswith(("/v1/embeddings", "/v1/images"))


def arguments_of(call: Turn) -> str:
    return call.arguments if isinstance(call.arguments, str) else as_json(call.arguments)


def _add_request(content: Content, request: object, *, is_conversation: bool) -> None:
    fields = as_object(request)
    said = fields.get("messages", fields.get("input", fields.get("prompt")))
    if is_conversation and isinstance(said, str):
        said = [{"role": "user", "content": said}]
    if isinstance(said, list) and (system := fields.get("system") or fields.get("instructions")):
        said = [{"role": "system", "content": system}, *said]
    if said is not None and fields.get("tools"):
        said = {"tools": fields["tools"], "messages": said}
    content.input = as_json(request if said is None else said)
    if "model" in fields or said is not None:
        content.parameters = {
            name: value
            for name, value in fields.items()
            if name not in _NO_PARAMETERS and value is not None and len(jsontext.dumps(value)) <= _MAX_PARAMETER
        }


def _add_reply(content: Content, reply: object) -> None:
    fields = as_object(reply)
    choices = as_objects(fields.get("choices"))
    answers = [list(reply_turns({"choices": [choice]})) for choice in choices] or [list(reply_turns(reply))]
    content.tool_calls = [turn for turns in answers for turn in turns if turn.speaker == "tool call"]
    reasons = [choice.get("finish_reason") for choice in choices] or [fields.get("stop_reason") or fields.get("status")]
    content.finish_reasons = tuple(filter(None, map(as_text, reasons)))
    if choices or "content" in fields or "output" in fields:
        messages = [_message(turns) for turns in answers]
        if fields.get("error"):
            messages[0]["error"] = fields["error"]
        content.output = as_json(messages if len(messages) > 1 else messages[0])
    else:
        # Of vectors and images, only how many there are.
        content.output = as_json(answers[0][0].text if as_objects(fields.get("data")) else reply)


def _message(turns: list[Turn]) -> JsonObject:
    message: JsonObject = {"role": "assistant", "content": None}
    for speaker, name in _SPOKEN.items():
        if texts := [turn.text for turn in turns if turn.speaker == speaker]:
            message[name] = "\n".join(texts)
    if calls := [turn for turn in turns if turn.speaker == "tool call"]:
        message["tool_calls"] = [
            {"id": call.call_id, "type": "function", "function": {"name": call.tool, "arguments": arguments_of(call)}}
            for call in calls
        ]
    return message
