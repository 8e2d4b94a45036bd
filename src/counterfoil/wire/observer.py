"""Watches a stream go by.

Most events of a stream differ from the one before only in their text. A run of them is read as one.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from counterfoil.wire import jsontext
from counterfoil.wire.accumulator import StreamAccumulator
from counterfoil.wire.framing import StreamFormat
from counterfoil.wire.jsontext import BadJson, JsonObject, as_text
from counterfoil.wire.meter import Meter

logger = logging.getLogger(__name__)


MAX_REBUILT_STREAM = 64 << 20
_BATCH_BYTES = 32 << 10
_DONE: JsonObject = {}  # stands for `data: [DONE]`


class StreamObserver:
    """Hands events to the meter and, if the content is wanted, to a rebuilder.

    Events come milliseconds apart, when the processor's caches have gone cold. Reading them in batches costs a
    fraction of reading each at once, so only the first output and the urgent events are read as they come.
    """

    def __init__(
        self,
        stream: StreamFormat,
        meter: Meter,
        rebuilder: StreamAccumulator | None = None,
        raw_limit: int | None = None,
    ) -> None:
        self.meter = meter
        self._event_data = stream.event_data
        self._rebuilder = rebuilder
        self._unread: list[bytes] = []
        self._raw_limit = raw_limit
        self.raw: list[bytes] = []  # all of the stream, if it is within the limit. 0 is no limit
        self.size = self._bytes_read = 0
        self.unreadable_events = self._events = self._runs = 0

    @property
    def content_size(self) -> int:
        """Roughly that of the rebuilt reply, which has what a run of events repeats only once."""
        return self.meter.output_chars + self.size * self._runs // max(self._events, 1)

    def feed(self, events: bytes) -> None:
        self._unread.append(events)
        self.size += len(events)
        if not self.meter.output_deltas or self.size - self._bytes_read > _BATCH_BYTES:
            return self.flush()
        for sign in self.meter.urgent:
            if events.find(sign) >= 0:
                return self.flush()
        return None

    def flush(self) -> None:
        events = b"".join(self._unread)
        self._unread.clear()
        self._bytes_read = self.size
        if self._raw_limit is not None and not 0 < self._raw_limit < self.size:
            self.raw.append(events)
        if self.size > MAX_REBUILT_STREAM:
            self._rebuilder = None
        for event, count in coalesce(self._parsed(events), self.meter.find_text):
            if event is _DONE:
                self.meter.read_done()
                continue
            self.meter.read_event(event)
            self.meter.output_deltas += count - 1
            self._events, self._runs = self._events + count, self._runs + 1
            if self._rebuilder is not None:
                try:
                    self._rebuilder.add(event)
                except RecursionError:
                    self._give_up_rebuilding()

    def accumulated(self) -> bytes | None:
        """The reply so far as unstreamed JSON, if it could be rebuilt."""
        try:
            reply = self._rebuilder and self._rebuilder.result()
            return None if reply is None else jsontext.dumps(reply)
        except RecursionError:
            self._give_up_rebuilding()
            return None

    def _parsed(self, events: bytes) -> Iterator[JsonObject]:
        for data in self._event_data(events):
            try:
                yield _DONE if data.startswith(b"[DONE]") else jsontext.load_object(data)
            except BadJson:
                self.unreadable_events += 1

    def _give_up_rebuilding(self) -> None:
        logger.warning("A stream is nested too deeply to rebuild. It is still relayed and metered.")
        self._rebuilder = None


FindText = Callable[[JsonObject], tuple[JsonObject, str] | None]


@dataclass(slots=True)
class _Run:
    event: JsonObject  # the first, without its text
    holder: JsonObject
    name: str
    texts: list[str]

    def as_one(self) -> tuple[JsonObject, int]:
        self.holder[self.name] = "".join(self.texts)
        return self.event, len(self.texts)


def coalesce(events: Iterable[JsonObject], find_text: FindText) -> Iterator[tuple[JsonObject, int]]:
    """Each event, with how many it stands for."""
    run: _Run | None = None
    for event in events:
        holder, name = find_text(event) or ({}, "")
        if text := as_text(holder.get(name)):
            holder[name] = ""
            if run and event == run.event:
                run.texts.append(text)
                continue
        if run:
            yield run.as_one()
        run = _Run(event, holder, name, [text]) if text else None
        if not run:
            yield event, 1
    if run:
        yield run.as_one()
