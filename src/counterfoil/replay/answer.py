"""A recorded call as the reply of a provider."""

from collections.abc import Sequence
from types import MappingProxyType

from counterfoil.errors import HttpError
from counterfoil.records.kept import KeptCall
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
    record, protocol = call.record, protocol_at(call.record.endpoint)
    status = record.attempts[-1].status_code if record.attempts else None
    body, failure = call.response(), None
    if (
        "error_code" in record.metadata
        or status != record.status_code
        or (body == b"null" and not record.response_headers)
    ):
        headers = {"x-should-retry": "false"} if record.status_code == 429 else {}
        code = record.metadata.get("error_code", "recorded_error")
        failure = HttpError(record.status_code, code, record.error_message or "", headers=headers)
    headers = {"content-type": "application/json", **record.response_headers}
    if call.has_frames:
        frames = list(sse.split_events(jsontext.loads(body).encode(errors="replace")))
        return Answer(
            status or 200,
            _STREAM | record.response_headers,
            frames,
            failure if "error_code" in record.metadata else None,
        )
    if failure and (record.error_message or status is None):
        raise failure
    reply = jsontext.loads(body)
    if record.status_code < 300 and request.get("stream") is True and protocol not in (EMBEDDINGS, IMAGES):
        return Answer(
            record.status_code,
            headers | _STREAM,
            stream_of(protocol, as_object(reply), request),
        )
    text = reply.encode(errors="replace") if isinstance(reply, str) else b"" if reply is None else body
    return Answer(record.status_code, headers, [text])
