"""Writes a call's prompt and answers as the messages of OpenTelemetry's conventions for generative AI."""

from collections.abc import Iterable, Sequence
from itertools import groupby, zip_longest

from counterfoil.tracing.spans import Attributes
from counterfoil.wire.jsontext import JsonObject, as_json
from counterfoil.wire.transcript import Turn, request_turns

_ROLES = {"tool call": "assistant", "reasoning": "assistant", "refusal": "assistant", "tool result": "tool"}
_PREVIEW_CHARACTERS = 2000


def message_attributes(request: object, answers: list[list[Turn]], finish_reasons: Sequence[str]) -> Attributes:
    """Return the attributes for a decoded request and the turns of each answer. Absent content gives None."""
    prompt = [turn for turn in request_turns(request) if turn.speaker != "tools"]
    # Each tool result is a message of its own.
    groups = groupby(prompt, lambda turn: (_role(turn), turn.speaker == "tool result" and turn.call_id))
    inputs = [_message(role, turns) for (role, _), turns in groups]
    outputs = [
        _message("assistant", turns) | {"finish_reason": reason or "unknown"}
        for turns, reason in zip_longest(answers, finish_reasons[: len(answers)])
    ]
    return {
        "gen_ai.input.messages": as_json(inputs) if inputs else None,
        "gen_ai.output.messages": as_json(outputs) if outputs else None,
        # Arize Phoenix shows these two in its lists of traces and sessions.
        "input.value": _last_text(prompt, "user"),
        "output.value": _last_text(answers[0], "assistant") if answers else None,
        "output.mime_type": "text/plain" if answers and _last_text(answers[0], "assistant") else None,
    }


def _role(turn: Turn) -> str:
    return _ROLES.get(turn.speaker, turn.speaker)


def _message(role: str, turns: Iterable[Turn]) -> JsonObject:
    return {"role": role, "parts": list(map(_part, turns))}


def _part(turn: Turn) -> JsonObject:
    if turn.speaker == "tool call":
        return {"type": "tool_call", "id": turn.call_id or None, "name": turn.tool, "arguments": turn.arguments}
    if turn.speaker == "tool result":
        return {"type": "tool_call_response", "id": turn.call_id or None, "response": turn.text}
    return {"type": "reasoning" if turn.speaker == "reasoning" else "text", "content": turn.text}


def _last_text(turns: list[Turn], speaker: str) -> str | None:
    return next((turn.text[:_PREVIEW_CHARACTERS] for turn in reversed(turns) if turn.speaker == speaker), None)
