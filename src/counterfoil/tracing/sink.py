"""Connects the gateway's records to metrics and tracing."""

from collections import Counter

from counterfoil.core import money
from counterfoil.gateway.ports import Sink
from counterfoil.records.record import Record
from counterfoil.tracing.metrics import Metrics
from counterfoil.tracing.tracer import Tracing
from counterfoil.wire.registry import get_registry


class TracingSink:
    """A sink that counts and traces each model call after the wrapped sink has stored its record."""

    def __init__(self, sink: Sink, tracing: Tracing, metrics: Metrics) -> None:
        self._sink = sink
        self._tracing = tracing
        self._metrics = metrics
        self._open: set[str] = set()
        self._judge_calls: Counter[str] = Counter()
        self._judge_cost = 0
        queue = tracing.queue
        metrics.gauge("open_calls", "Calls that a provider is working on.", self._open.__len__)
        metrics.gauge("trace_backlog_bytes", "Memory used by spans that are not yet sent.", lambda: queue.size)
        metrics.counter("traces_sent", "Calls, requests and trials whose spans were accepted.", lambda: queue.sent)
        metrics.counter("traces_dropped", "Those whose spans were dropped.", queue.dropped.copy, label="reason")
        metrics.counter("judge_calls", "Calls to smart routing's judge.", self._judge_calls.copy, label="outcome")
        metrics.counter(
            "judge_cost_usd", "Cost of judge calls, where it is known.", lambda: self._judge_cost / money.PICO_PER_USD
        )

    def check_room(self) -> None:
        self._sink.check_room()

    def begin(self, record: Record, room: int) -> None:
        self._sink.begin(record, room)
        self._open.add(record.request_id)

    def end(self, record: Record) -> None:
        self._sink.end(record)
        self._open.discard(record.request_id)
        # Listing models, counting tokens and fetching a stored response generate nothing.
        endpoint = get_registry().endpoint_at(record.endpoint)
        if (endpoint and endpoint.billed) or record.request_id.endswith(":background"):
            self._metrics.count(record)
            self._tracing.call(record)
        elif record.log_type == "judge":  # it costs money, but is not a client's request
            self._judge_calls[record.outcome] += 1
            self._judge_cost += record.cost.amount or 0
            self._tracing.call(record)
