"""One attempt at a translated call: the request for the provider, and the way back for its reply."""

from counterfoil.core.usage import Usage
from counterfoil.profiles.providers import ProviderProfile
from counterfoil.wire import jsontext, sse
from counterfoil.wire.base import Endpoint, WireProtocol
from counterfoil.wire.chat import CHAT
from counterfoil.wire.jsontext import BadJson, JsonObject, as_objects
from counterfoil.wire.messages import MESSAGES
from counterfoil.wire.request import ModelRequest
from counterfoil.wire.translate.replies import failure
from counterfoil.wire.translate.replies.base import Reader
from counterfoil.wire.translate.replies.failure import Failure
from counterfoil.wire.translation import TranslationNotes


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
        found = failure.from_body(status, body)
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
        return failure.from_object({} if "choices" in reply else reply)
    beside: JsonObject = {name: holder[name] for name in ("error", "code", "request_id") if name in holder}
    return failure.from_object(beside)
