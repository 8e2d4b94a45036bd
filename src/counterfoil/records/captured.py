"""A call with its content, from wherever it was kept: a recording, a sidecar's folder or a server."""

from collections.abc import Callable

from msgspec import Struct

from counterfoil.records.record import Record
from counterfoil.wire import jsontext
from counterfoil.wire.observer import StreamObserver
from counterfoil.wire.registry import get_registry, readable_body


class CapturedCall(Struct, gc=False):
    """Each body is put together only when it is asked for. It is JSON, and a stream's frames are one string."""

    record: Record
    request: Callable[[], bytes]
    response: Callable[[], bytes]

    @property
    def has_frames(self) -> bool:
        return bool(self.record.metadata.get("streaming")) and self.response().startswith(b'"')

    def unstreamed_response(self) -> bytes:
        """The response as it would have been unstreamed."""
        if not self.has_frames:
            return self.response()
        protocol = get_registry().protocol_at(self.record.endpoint)
        tap = StreamObserver(protocol.stream, protocol.new_meter(), protocol.new_accumulator())
        tap.feed(jsontext.loads(self.response()).encode(errors="replace"))
        tap.flush()
        return tap.accumulated() or self.response()

    def readable_request(self) -> object:
        """Return the decoded request, in a form that `wire.transcript` reads."""
        return readable_body(self.record.endpoint, "request", jsontext.loads(self.request()))

    def readable_response(self) -> object:
        """Return the decoded, unstreamed response, in a form that `wire.transcript` reads."""
        return readable_body(self.record.endpoint, "response", jsontext.loads(self.unstreamed_response()))


class CapturedRun(Struct):
    calls: list[CapturedCall]  # in the order in which they ended
    is_masked: bool = False  # by a server's heuristics, and so not exact
    warnings: list[str] = []
