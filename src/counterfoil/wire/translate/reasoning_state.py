"""A Chat provider's reasoning state, which the client carries between turns.

Providers want their reasoning back in a tool conversation, each in its own fields. Those travel as a thinking block's
`signature`, or a reasoning item's `encrypted_content`. That is plain JSON, so the privacy filter can mask what is in
it.
"""

from counterfoil.wire.jsontext import JsonObject, as_json, as_object, as_objects, as_text
from counterfoil.wire.translate.tool_map import parse_object

TEXT_FIELDS = ("reasoning_content", "reasoning")
SIGNATURE_FIELDS = ("extra_content", "thought_signature")  # Gemini's, on a message or on a tool call

_VERSION = "counterfoil.1:"


def seal(model: str, state: JsonObject) -> str:
    """Encode a state. It may have `field` (the text's source), `details`, `message` and `calls` (signatures by id)."""
    return _VERSION + as_json({"model": model} | state)


def unseal(sealed: str, model: str) -> JsonObject | None:
    """Decode a state. Return None unless this model made it, since another would refuse it."""
    state = parse_object(sealed.removeprefix(_VERSION)) if sealed.startswith(_VERSION) else None
    return state if state and state.get("model") == model else None


def signatures(fields: JsonObject) -> JsonObject:
    return {name: fields[name] for name in SIGNATURE_FIELDS if fields.get(name)}


def restore(message: JsonObject, thoughts: list[tuple[str, JsonObject]]) -> None:
    """Put reasoning texts and their states back into an assistant's message, as the provider sent them."""
    states = [state for _, state in thoughts]
    for field in (*TEXT_FIELDS, "content"):
        if not (text := "".join(text for text, state in thoughts if state.get("field") == field)):
            continue
        if field == "content":  # Mistral's
            said = message["content"]
            parts = [{"type": "text", "text": said}] if said and isinstance(said, str) else as_objects(said)
            message["content"] = [{"type": "thinking", "thinking": [{"type": "text", "text": text}]}, *parts]
        else:
            message[field] = text
    if details := join_details([detail for state in states for detail in as_objects(state.get("details"))]):
        message["reasoning_details"] = details
    of_calls: JsonObject = {}
    for state in states:
        message |= signatures(as_object(state.get("message")))
        of_calls |= as_object(state.get("calls"))
    for call in message.get("tool_calls", ()):
        call |= signatures(as_object(of_calls.get(call["id"])))


def join_details(fragments: list[JsonObject]) -> list[JsonObject]:
    """Return OpenRouter's `reasoning_details` with the fragments of each streamed text joined."""
    runs: list[list[JsonObject]] = []
    for fragment in fragments:
        if runs and _continues(runs[-1][-1], fragment):
            runs[-1].append(fragment)
        else:
            runs.append([fragment])
    details = []
    for run in runs:
        detail = run[0] | {name: value for fragment in run for name, value in fragment.items() if value}
        texts = [name for name in ("text", "summary") if name in detail]
        details.append(detail | {name: "".join(as_text(fragment.get(name)) for fragment in run) for name in texts})
    return details


def _continues(last: JsonObject, fragment: JsonObject) -> bool:
    is_open = last.get("type") in ("reasoning.text", "reasoning.summary") and not last.get("signature")
    return is_open and all(last.get(name) == fragment.get(name) for name in ("type", "index"))
