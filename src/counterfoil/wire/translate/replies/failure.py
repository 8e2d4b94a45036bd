"""A provider's error, in any of the shapes that providers use, and in the client's."""

from typing import NamedTuple

from counterfoil.wire import jsontext
from counterfoil.wire.error_body import error_type
from counterfoil.wire.jsontext import BadJson, JsonObject, as_count, as_json, as_object, as_objects, as_text, without

_MAX_PLAIN_MESSAGE = 4000


class Failure(NamedTuple):
    message: str
    type: str
    extras: JsonObject  # `code`, `param` and whatever else the provider said

    def for_openai(self) -> JsonObject:
        return {"error": {"param": None, "code": None} | self.extras | {"message": self.message, "type": self.type}}

    def for_anthropic(self) -> JsonObject:
        # Claude Code compacts its conversation when it reads these words.
        lead = "prompt is too long: " if self.extras.get("code") == "context_length_exceeded" else ""
        return {"type": "error", "error": self.extras | {"type": self.type, "message": lead + self.message}}


def from_body(status: int, body: bytes) -> Failure:
    try:
        value = jsontext.loads(body)
        return from_object(value if isinstance(value, dict) else as_objects(value)[0], status)  # Gemini sends a list
    except (BadJson, IndexError, RecursionError):
        text = body[:_MAX_PLAIN_MESSAGE].decode(errors="replace").strip()
        return Failure(text or f"The provider answered {status}.", error_type(status), {})


def from_object(reply: JsonObject, status: int | None = None) -> Failure:
    """Without a status, the error came inside a 200."""
    error = dict(as_object(reply.get("error")) or reply)
    if "request_id" in reply:
        error["request_id"] = reply["request_id"]
    said = next((error.pop(name) for name in ("message", "error", "detail") if error.get(name)), None)
    message = as_text(said) or (as_json(said) if said else "The provider reported an error.")
    kind = as_text(error.pop("type", None))
    code = as_count(error.get("code")) or 0
    fallback = error_type(status or (code if 400 <= code < 600 else 502))
    extras = without(error, "object", "choices", "usage")
    return Failure(message, fallback if kind in ("", "error") else kind, extras)
