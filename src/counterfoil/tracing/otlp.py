"""Encodes OTLP/HTTP requests and decodes their responses. Import it lazily: protobuf is slow to load."""

from collections.abc import Iterable, Mapping
from typing import Any

from google.protobuf import json_format, message
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from opentelemetry.proto.trace.v1 import trace_pb2

from counterfoil import __version__
from counterfoil.tracing.spans import Span, Value

_KINDS = {
    "internal": trace_pb2.Span.SPAN_KIND_INTERNAL,
    "server": trace_pb2.Span.SPAN_KIND_SERVER,
    "client": trace_pb2.Span.SPAN_KIND_CLIENT,
}


class OtlpBatch:
    """One request's spans, as a `TracesData`. It has the same bytes as an `ExportTraceServiceRequest`."""

    def __init__(self, resource: Mapping[str, str], shared: Mapping[str, str]) -> None:
        self._shared = shared  # attributes of every span
        self._message = trace_pb2.TracesData()
        resource_spans = self._message.resource_spans.add()
        _add_attributes(resource_spans.resource.attributes, resource)
        self._spans = resource_spans.scope_spans.add(scope={"name": "counterfoil", "version": __version__}).spans

    def add(self, spans: Iterable[Span]) -> None:
        for span in spans:
            added = self._spans.add(
                name=_utf8(span.name),
                trace_id=bytes.fromhex(span.trace_id),
                span_id=bytes.fromhex(span.span_id),
                parent_span_id=bytes.fromhex(span.parent_id or ""),
                kind=_KINDS[span.kind],
                start_time_unix_nano=span.started_us * 1000,
                end_time_unix_nano=span.finished_us * 1000,
            )
            _add_attributes(added.attributes, span.attributes)
            _add_attributes(added.attributes, self._shared)
            if span.error is not None:
                added.status.code, added.status.message = trace_pb2.Status.STATUS_CODE_ERROR, _utf8(span.error)

    def body(self) -> bytes:
        body: bytes = self._message.SerializeToString()
        return body


def read_partial_success(body: bytes, content_type: str) -> tuple[int, str]:
    """Return how many spans an accepted request lost, and the backend's explanation or warning."""
    response = ExportTraceServiceResponse()
    try:
        if content_type == "application/json":
            json_format.Parse(body, response, ignore_unknown_fields=True)
        else:
            response.ParseFromString(body)
    except (message.Error, json_format.Error, UnicodeDecodeError):
        return 0, ""  # some backends answer with a body of their own, and then only the status counts
    return max(response.partial_success.rejected_spans, 0), response.partial_success.error_message


def _add_attributes(pairs: Any, attributes: Mapping[str, Value]) -> None:
    for name, value in attributes.items():
        if value is None:
            continue
        pair = pairs.add()
        pair.key = name
        if isinstance(value, str):
            pair.value.string_value = _utf8(value)
        elif isinstance(value, bool):
            pair.value.bool_value = value
        elif isinstance(value, int):
            pair.value.int_value = value
        elif isinstance(value, float):
            pair.value.double_value = value
        else:
            for text in value:
                pair.value.array_value.values.add(string_value=_utf8(text))


def _utf8(text: str) -> bytes:
    """Encode text, replacing lone surrogates, which JSON allows and protobuf does not."""
    return text.encode(errors="replace")
