"""A provider's error, in any of the shapes that providers use, and in the client's.

The two halves of a reply's way: a reader of the provider's events, and a writer of the client's.

One attempt at a translated call: the request for the provider, and the way back for its reply.
"""

import secrets
from abc import ABC, abstractmethod
from typing import Literal, NamedTuple, Protocol

from counterfoil.core.usage import Usage
from counterfoil.profiles.providers import ProviderProfile
from counterfoil.wire import jsontext, sse
from counterfoil.wire.base import Endpoint, WireProtocol
from counterfoil.wire.chat import CHAT
from counterfoil.wire.error_body import error_type
from counterfoil.wire.jsontext import BadJson, JsonObject, as_count, as_json, as_object, as_objects, as_text, without
from counterfoil.wire.messages import MESSAGES
from counterfoil.wire.request import ModelRequest
from counterfoil.wire.translation import TranslationNotes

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


Ending = Literal["stop", "tool_calls", "length", "content_filter"]


class Reader(Protocol):
    """Adds the client's events to `out`."""

    out: list[JsonObject]

    @property
    def is_holding(self) -> bool:
        """Whether something has come that cannot be passed on yet."""

    def read_event(self, event: JsonObject) -> None: ...

    def read_reply(self, reply: JsonObject) -> None: ...

    def finish(self, usage: Usage) -> None: ...

    def fail(self, failure: Failure, usage: Usage | None) -> None: ...


class Writer(ABC):
    """Takes a Chat answer piece by piece. One call is open at a time, and text may come while it is."""

    def __init__(self) -> None:
        self.out: list[JsonObject] = []
        self.is_holding = False

    @abstractmethod
    def begin(self, model: str) -> None: ...

    @abstractmethod
    def text(self, text: str) -> None: ...

    @abstractmethod
    def refusal(self, text: str) -> None: ...

    @abstractmethod
    def cite(self, annotation: JsonObject) -> None: ...

    @abstractmethod
    def think(self, text: str) -> None: ...

    @abstractmethod
    def end_thought(self, sealed: str) -> None:
        """Closes the reasoning, which may have had no text."""

    @abstractmethod
    def begin_call(self, call_id: str, name: str) -> None: ...

    @abstractmethod
    def arguments(self, text: str) -> None: ...

    @abstractmethod
    def end_call(self, arguments: str) -> None: ...

    @abstractmethod
    def finish(self, ending: Ending, stop_sequence: str, usage: Usage) -> None: ...

    @abstractmethod
    def fail(self, failure: Failure, usage: Usage | None) -> None: ...


def new_id(prefix: str) -> str:
    """Clients tell messages and calls apart by id, and some providers repeat theirs."""
    return f"{prefix}_{secrets.token_hex(12)}"


class EventTranslation:
    """`notes` grows while the reply is read."""

    def __init__(
        self,
        client: WireProtocol,
        endpoint: Endpoint,
        request: ModelRequest,
        notes: TranslationNotes,
        reader: Reader,
        provider: ProviderProfile,
    ) -> None:
        self.endpoint = endpoint
        self.request = request
        self.notes = notes
        self._client = client
        self._reader = reader
        # The kind of meter that fills the row, so that the client sees the same counts.
        self._meter = endpoint.protocol.new_meter(provider)
        self._is_over = False

    def response(self, body: bytes) -> bytes:
        """A whole 2xx reply, which may hold an error."""
        try:
            self._meter.read_body(body)
            if self._meter.is_nonsense:
                return self.error(502, body)
            self._reader.read_reply(reply := jsontext.load_object(body))
            if self._meter.failed:
                self._fail(_failure_in(reply))
            else:
                self._finish()
            return jsontext.dumps(self._rebuilt())
        except (BadJson, RecursionError):
            return self.error(502, body)

    def error(self, status: int, body: bytes) -> bytes:
        found = from_body(status, body)
        return jsontext.dumps(found.for_anthropic() if self._client is MESSAGES else found.for_openai())

    def events(self, events: bytes) -> bytes:
        """Whole events in, the client's out."""
        if self._is_over:
            return b""
        is_idle = True
        try:
            for data in sse.event_data(events):
                is_idle &= not self._read(data)
                if self._is_over:
                    break
            written = self._written()
        except RecursionError:
            self._reader.out.clear()
            self._fail(Failure("The provider's reply is nested too deeply to translate.", "api_error", {}))
            return self._written()
        return written or (sse.KEEP_ALIVE if events and (is_idle or self._reader.is_holding) else b"")

    def end(self) -> bytes:
        """The closing events, if the answer was complete and they are still owed."""
        if self._is_over or not self._meter.complete:
            return b""
        self._finish()
        return self._written()

    def _read(self, data: bytes) -> bool:
        """Whether it was more than a sign of life."""
        if data.startswith(b"[DONE]"):
            self._meter.read_done()
        else:
            try:
                event = jsontext.load_object(data)
            except BadJson:
                self.notes.left_out("an event that is no JSON object")
                return False
            if event.get("type") == "ping":
                return False
            self._meter.read_event(event)
            self._reader.read_event(event)
            if self._meter.failed:
                self._fail(_failure_in(event))
        if self._meter.ended and not self._is_over:
            self._finish()
        return True

    def _finish(self) -> None:
        usage = self._meter.usage
        if not self._meter.usage_is_final:
            self.notes.changed("usage is an estimate, since the provider gave none")
            usage = self._meter.estimate(self.request.estimated_tokens())
        self._is_over = True
        self._reader.finish(usage or Usage())

    def _fail(self, found: Failure) -> None:
        self._is_over = self._meter.failed = True
        self._reader.fail(found, self._meter.usage)

    def _written(self) -> bytes:
        out = self._reader.out
        events = [sse.event(jsontext.dumps(event), event.get("type", "")) for event in out]
        out.clear()
        if self._client is CHAT and self._is_over and not self._meter.failed:
            events.append(sse.event(b"[DONE]"))
        return b"".join(events)

    def _rebuilt(self) -> JsonObject:
        rebuilder = self._client.new_accumulator()
        for event in self._reader.out:
            rebuilder.add(event)
        reply = rebuilder.result() or {}
        return reply | {"type": "error"} if self._client is MESSAGES and self._meter.failed else reply


def _failure_in(reply: JsonObject) -> Failure:
    choices = [choice for choice in as_objects(reply.get("choices")) if choice.get("error")]
    holder = next((each for each in (reply, *choices) if each.get("error")), None)
    if holder is None:
        return from_object({} if "choices" in reply else reply)
    beside: JsonObject = {name: holder[name] for name in ("error", "code", "request_id") if name in holder}
    return from_object(beside)
