"""Shows each model call to the metrics and the tracer, once its record is safe."""

from counterfoil.gateway.endpoints import BILLED_PATHS
from counterfoil.gateway.ports import Sink
from counterfoil.records.record import Record
from counterfoil.tracing.metrics import Metrics
from counterfoil.tracing.tracer import Tracing


class WatchedSink:
    def __init__(self, sink: Sink, tracing: Tracing, metrics: Metrics) -> None:
        self._sink = sink
        self._tracing = tracing
        self._metrics = metrics
        self._open: set[str] = set()
        backlog = tracing.backlog
        metrics.gauge("open_calls", "Calls that a provider is working on.", self._open.__len__)
        metrics.gauge("trace_backlog_bytes", "Memory held for spans that are not yet sent.", lambda: backlog.size)
        metrics.counter("traces_sent", "Calls, requests and trials whose spans a backend took.", lambda: backlog.sent)
        metrics.counter("traces_dropped", "Those whose spans were given up.", backlog.dropped.copy, label="reason")

    def check_room(self) -> None:
        self._sink.check_room()

    def begin(self, record: Record, room: int) -> None:
        self._sink.begin(record, room)
        self._open.add(record.request_id)

    def end(self, record: Record) -> None:
        self._sink.end(record)
        self._open.discard(record.request_id)
        # Listing models, counting tokens and fetching a stored response generate nothing.
        if record.endpoint in BILLED_PATHS or record.request_id.endswith(":background"):
            self._metrics.count(record)
            self._tracing.call(record)
