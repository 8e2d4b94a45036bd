"""Encodes OTLP/HTTP requests and decodes their responses. Import it lazily: protobuf is slow to load.

Requests are written field by field, with the numbers of OTLP's trace.proto and common.proto. Setting each attribute of
a protobuf message costs several times as much, and copies a long prompt three times.
"""

import struct
from collections.abc import Iterable, Mapping
from functools import lru_cache

from google.protobuf import json_format, message
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse

from counterfoil import __version__
from counterfoil.tracing.spans import Span, Value

# A field starts with its number times eight, plus its type: 0 for a varint, 1 for eight bytes, 2 for sized bytes.
_FIRST, _SECOND = b"\x0a", b"\x12"
_PARENT, _NAME, _ATTRIBUTE, _STATUS = b"\x22", b"\x2a", b"\x4a", b"\x7a"  # of a span
_BOOL, _INT, _DOUBLE, _ARRAY = b"\x10", b"\x18", b"\x21", b"\x2a"  # of a value. Text is its first field
_KIND_AND_TIMES = struct.Struct("<BBBQBQ")
_KIND, _START, _END = 0x30, 0x39, 0x41
_KINDS = {"internal": 1, "server": 2, "client": 3}
_IS_ERROR = b"\x18\x02"
_CHUNK_BYTES = 256 << 10
_ONE_BYTE = tuple(bytes([number]) for number in range(128))


class OtlpBatch:
    """One request's spans, as an `ExportTraceServiceRequest`."""

    def __init__(self, resource: Mapping[str, str], shared: Mapping[str, str]) -> None:
        self._resource = _field(_FIRST, b"".join(_pair(name, value, _FIRST) for name, value in resource.items()))
        self._shared = b"".join(map(_pair, shared, shared.values()))  # attributes of every span
        self._pair = lru_cache(None, typed=True)(_pair)  # the spans of a batch have most attributes in common
        self._pieces = [_field(_FIRST, _text(_FIRST, "counterfoil") + _text(_SECOND, __version__))]  # the scope
        self._unjoined_bytes = 0
        self._chunks: list[bytes] = []

    def add(self, spans: Iterable[Span]) -> None:
        for span in spans:
            times = _START, span.started_us * 1000, _END, span.finished_us * 1000
            pieces = [
                _field(_FIRST, bytes.fromhex(span.trace_id)),
                _field(_SECOND, bytes.fromhex(span.span_id)),
                _field(_PARENT, bytes.fromhex(span.parent_id)) if span.parent_id else b"",
                _text(_NAME, span.name),
                _KIND_AND_TIMES.pack(_KIND, _KINDS[span.kind], *times),
            ]
            for name, value in span.attributes.items():
                if type(value) is bytes:  # it may be long, so it is not copied yet
                    pieces += _start_of_text(name, len(value)), value
                elif value is not None:
                    pieces.append(self._pair(name, value))
            pieces.append(self._shared)
            if span.error is not None:
                pieces.append(_field(_STATUS, _text(_SECOND, span.error) + _IS_ERROR))
            self._pieces += _SECOND, _varint(size := sum(map(len, pieces))), *pieces
            self._unjoined_bytes += size
            if self._unjoined_bytes > _CHUNK_BYTES:
                self._chunks.append(b"".join(self._pieces))
                self._pieces, self._unjoined_bytes = [], 0

    def chunks(self) -> list[bytes]:
        """Return the request's body in chunks. One block of megabytes would be mapped and zeroed for each batch."""
        chunks = [*self._chunks, b"".join(self._pieces)]
        size = sum(map(len, chunks))
        start = self._resource + _SECOND + _varint(size)
        return [_FIRST + _varint(len(start) + size) + start, *filter(None, chunks)]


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


def _pair(name: str, value: Value, tag: bytes = _ATTRIBUTE) -> bytes:
    """Encode an attribute, as a `KeyValue`."""
    if isinstance(value, str):
        text = value.encode(errors="replace")
        return _start_of_text(name, len(text), tag) + text
    if isinstance(value, bool):
        encoded = _BOOL + _ONE_BYTE[value]
    elif isinstance(value, int):
        encoded = _INT + _varint(value % 2**64)
    elif isinstance(value, float):
        encoded = _DOUBLE + struct.pack("<d", value)
    else:
        assert isinstance(value, tuple)
        encoded = _field(_ARRAY, b"".join([_field(_FIRST, _text(_FIRST, each)) for each in value]))
    return _field(tag, _text(_FIRST, name) + _field(_SECOND, encoded))


@lru_cache(1024)
def _start_of_text(name: str, size: int, tag: bytes = _ATTRIBUTE) -> bytes:
    """Encode an attribute up to the start of its text, which has this many bytes."""
    start = _FIRST + _varint(size)
    start = _text(_FIRST, name) + _SECOND + _varint(len(start) + size) + start
    return tag + _varint(len(start) + size) + start


def _text(tag: bytes, text: str) -> bytes:
    """Encode text, replacing lone surrogates, which JSON allows and protobuf does not."""
    return _field(tag, text.encode(errors="replace"))


def _field(tag: bytes, data: bytes) -> bytes:
    return tag + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return _ONE_BYTE[number] if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)
