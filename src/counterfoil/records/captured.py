"""Calls with their bodies, as read from a recording, a sidecar's directory or a server."""

from collections.abc import Callable

from msgspec import Struct

from counterfoil.records.record import Record
from counterfoil.wire import jsontext
from counterfoil.wire.observer import StreamObserver
from counterfoil.wire.registry import get_registry, readable_body


class CapturedCall(Struct, gc=False):
    """A record with functions that assemble its two bodies as JSON on demand. A raw stream is one JSON string."""

    record: Record
    request: Callable[[], bytes]
    response: Callable[[], bytes]

    @property
    def has_frames(self) -> bool:
        return bool(self.record.metadata.get("streaming")) and self.response().startswith(b'"')

    def unstreamed_response(self) -> bytes:
        """Return the response as it would have been without streaming."""
        if not self.has_frames:
            return self.response()
        protocol = get_registry().protocol_at(self.record.endpoint)
        observer = StreamObserver(protocol.stream, protocol.new_meter(), protocol.new_accumulator())
        observer.feed(jsontext.loads(self.response()).encode(errors="replace"))
        observer.flush()
        return observer.accumulated() or self.response()

    def readable_request(self) -> object:
        """Return the decoded request, in a form that `wire.transcript` reads."""
        return readable_body(self.record.endpoint, "request", jsontext.loads(self.request()))

    def readable_response(self) -> object:
        """Return the decoded, unstreamed response, in a form that `wire.transcript` reads."""
        return readable_body(self.record.endpoint, "response", jsontext.loads(self.unstreamed_response()))


class CapturedRun(Struct):
    """The calls of one run, with any warnings from reading them."""

    calls: list[CapturedCall]  # in the order in which they ended
    is_masked: bool = False  # a server has masked the bodies, so they are not exact
    warnings: list[str] = []
