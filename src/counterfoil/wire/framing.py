"""How a stream of bytes is divided into events. `sse` is the usual format."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, Protocol


class Framer(Protocol):
    """Takes a stream in chunks of any size, and returns it cut only between events."""

    @property
    def buffered(self) -> int:
        """The number of bytes that wait for the end of their event."""

    def feed(self, chunk: bytes, /) -> bytes:
        """Return the events that this chunk completes, which may be none."""

    def flush(self) -> bytes:
        """Return the bytes after the last whole event."""


class StreamFormat(NamedTuple):
    """A way to send events over HTTP. Both functions take one or more whole events."""

    content_type: bytes
    new_framer: Callable[[], Framer]
    split_events: Callable[[bytes], Iterable[bytes]]  # each event as it was sent
    event_data: Callable[[bytes], Iterable[bytes]]  # the JSON object in each event
    keep_alive: bytes = b""  # what clients ignore between events; empty if there is no such thing

    @property
    def headers(self) -> dict[str, str]:
        """The headers that announce such a stream."""
        return {"content-type": self.content_type.decode()}
