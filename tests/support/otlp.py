"""A trace backend on loopback. It takes OTLP/HTTP on any path, and so stands in for Langfuse too."""

import gzip
import json
import threading
from dataclasses import dataclass

from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1 import trace_pb2
from prometheus_client.parser import text_string_to_metric_families

from tests.support.gateway import eventually
from tests.support.provider import Provider

PUBLIC_KEY = "pk-lf-made-up"
SECRET_KEY = "made-up-langfuse-secret-7c1e"
_AT_ONCE = {"OTEL_BSP_SCHEDULE_DELAY": "10"}


@dataclass
class Span:
    name: str
    trace_id: str
    span_id: str
    parent_id: str | None
    kind: str  # INTERNAL, SERVER or CLIENT
    started_us: int
    finished_us: int
    error: str | None
    attributes: dict
    resource: dict
    path: str  # that it was posted to
    headers: object

    def __getitem__(self, name):
        return self.attributes[name]

    def observed(self, name):
        """An attribute of Langfuse's that holds JSON, or None."""
        return json.loads(self.attributes.get(f"langfuse.observation.{name}", "null"))

    @property
    def type(self):
        return self.attributes.get("langfuse.observation.type")


class Receiver(Provider):
    """Use it in a `with`. Give a gateway `otlp_env` or `langfuse_env`, then `wait_for` its spans."""

    def reset(self):
        self.received, self._spans, self._decoded = [], [], 0
        self.script = lambda exchange: exchange.reply(b"", content_type="application/x-protobuf")

    @property
    def otlp_env(self):
        return {"OTEL_EXPORTER_OTLP_ENDPOINT": self.origin, **_AT_ONCE}

    @property
    def langfuse_env(self):
        keys = {"LANGFUSE_PUBLIC_KEY": PUBLIC_KEY, "LANGFUSE_SECRET_KEY": SECRET_KEY}
        return {"LANGFUSE_HOST": self.origin, **keys, **_AT_ONCE}

    def stall(self):
        """Answers nothing until the event that it returns is set."""
        go_on, answer = threading.Event(), self.script
        self.script = lambda exchange: go_on.wait(60) and answer(exchange)
        return go_on

    def spans(self, **wanted):
        """Those so far that match. A keyword names a field of `Span`, or else an attribute."""
        for request in self.received[self._decoded :]:
            self._spans += _spans_in(request)
            self._decoded += 1
        return [
            span
            for span in self._spans
            if all(getattr(span, name, span.attributes.get(name)) == value for name, value in wanted.items())
        ]

    def wait_for(self, count=1, **wanted):
        """The matching spans, once there are at least `count`."""
        return eventually(lambda: len(found := self.spans(**wanted)) >= count and found)

    def everything(self):
        """All the bytes that were sent, to look for a canary in."""
        return b"".join(map(_body_of, self.received))


def metric(gateway, name, **labels):
    """The sum of the samples at /metrics that have this name, less its prefix, and these labels."""
    families = text_string_to_metric_families(gateway.http.get("/metrics").raise_for_status().text)
    samples = (sample for family in families for sample in family.samples if sample.name == f"counterfoil_{name}")
    return sum(sample.value for sample in samples if labels.items() <= sample.labels.items())


def _body_of(request):
    return gzip.decompress(request.body) if request.headers.get("content-encoding") == "gzip" else request.body


def _spans_in(request):
    for group in ExportTraceServiceRequest.FromString(_body_of(request)).resource_spans:
        for span in (span for scope in group.scope_spans for span in scope.spans):
            yield Span(
                span.name,
                span.trace_id.hex(),
                span.span_id.hex(),
                span.parent_span_id.hex() or None,
                trace_pb2.Span.SpanKind.Name(span.kind).removeprefix("SPAN_KIND_"),
                span.start_time_unix_nano // 1000,
                span.end_time_unix_nano // 1000,
                span.status.message if span.status.code == trace_pb2.Status.STATUS_CODE_ERROR else None,
                {pair.key: _plain(pair.value) for pair in span.attributes},
                {pair.key: _plain(pair.value) for pair in group.resource.attributes},
                request.path,
                request.headers,
            )


def _plain(value):
    kind = value.WhichOneof("value")
    return [_plain(each) for each in value.array_value.values] if kind == "array_value" else getattr(value, kind)
