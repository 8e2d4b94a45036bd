"""A recorded call as the reply of a provider."""

from collections.abc import Sequence
from types import MappingProxyType

from counterfoil.errors import HttpError
from counterfoil.records.kept import KeptCall
from counterfoil.records.record import Record
from counterfoil.wire import jsontext, sse
from counterfoil.wire.jsontext import JsonObject, as_object, as_objects
from counterfoil.wire.protocols import EMBEDDINGS, IMAGES, protocol_at
from counterfoil.wire.restream import stream_of

_STREAM = MappingProxyType({"content-type": "text/event-stream"})


class Answer:
    def __init__(
        self, status: int, headers: dict[str, str], pieces: list[bytes], ending: HttpError | None = None
    ) -> None:
        self.status = status
        self.headers: Sequence[tuple[bytes, bytes]] = [
            (name.encode(), value.encode()) for name, value in headers.items()
        ]
        self._pieces = iter(pieces)
        self._ending = ending

    async def read(self) -> bytes:
        if not (piece := next(self._pieces, b"")) and self._ending:
            raise self._ending
        return piece

    def close(self) -> None:
        pass


def lack_in(call: KeptCall) -> str | None:
    """Why it cannot be answered, though it was recorded."""
    response = as_object(jsontext.loads(call.response()))
    if any(isinstance(item.get("embedding"), dict) for item in as_objects(response.get("data"))):
        return "A sidecar keeps only the size of an embedding."
    return "Its reply was not kept." if response.keys() & {"$binary", "_assembled", "_capture_failed"} else None


def answer_of(call: KeptCall, request: JsonObject) -> Answer:
    """Raises the gateway's own error, if that is what the command got."""
    record, protocol, body = call.record, protocol_at(call.record.endpoint), call.response()
    if call.has_frames:
        return _stream(record, jsontext.loads(body))
    status = record.attempts[-1].status_code if record.attempts else None
    has_no_reply = body == b"null" and not record.response_headers
    is_our_error = "error_code" in record.metadata or status != record.status_code or has_no_reply
    if is_our_error and (record.error_message or status is None):
        raise _error_of(record)
    reply, headers = jsontext.loads(body), {"content-type": "application/json", **record.response_headers}
    if record.status_code < 300 and request.get("stream") is True and protocol not in (EMBEDDINGS, IMAGES):
        return Answer(record.status_code, headers | _STREAM, stream_of(protocol, as_object(reply), request))
    text = reply.encode(errors="replace") if isinstance(reply, str) else b"" if reply is None else body
    return Answer(record.status_code, headers, [text])


def _stream(record: Record, text: str) -> Answer:
    """The record's status and headers may be those of a later round of search, which the command never saw."""
    frames = list(sse.split_events(text.encode(errors="replace")))
    tells_its_error = bool(frames) and b'"message":' + jsontext.dumps(record.error_message) in frames[-1]
    is_cut = "error_code" in record.metadata and not tells_its_error
    return Answer(200, record.response_headers | _STREAM, frames, _error_of(record) if is_cut else None)


def _error_of(record: Record) -> HttpError:
    code = record.metadata.get("error_code", "recorded_error")
    headers = {"x-should-retry": "false"} if record.status_code == 429 else {}
    return HttpError(record.status_code, code, record.error_message or "", headers=headers)
