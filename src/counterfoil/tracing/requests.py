"""The HTTP server span of a request, in the trace that its `traceparent` header names (W3C Trace Context)."""

import random
import re
from typing import NamedTuple

from counterfoil.tracing.spans import Attributes, Span, span_id_for

_TRACEPARENT = re.compile(
    r"(?!ff)(?P<version>[0-9a-f]{2})-(?!0{32})(?P<trace>[0-9a-f]{32})-(?!0{16})(?P<parent>[0-9a-f]{16})"
    r"-(?P<flags>[0-9a-f]{2})(?P<more>-.*)?"
)


class Parent(NamedTuple):
    trace_id: str
    span_id: str | None


class Served(NamedTuple):
    """A request that has ended. Its path and query are left out, since either may hold a secret."""

    request_id: str
    correlation_id: str
    method: str
    route: str | None
    status: int
    client_ip: str | None
    started_us: int
    finished_us: int

    @property
    def name(self) -> str:
        return f"{self.method} {self.route}" if self.route else self.method


def parent_from(traceparent: str) -> Parent | None:
    """None if the caller has chosen not to record this trace. A header that is not valid starts a new one."""
    found = _TRACEPARENT.fullmatch(traceparent)
    if not found or (found["version"] == "00" and found["more"]):
        return Parent(f"{random.getrandbits(128):032x}", None)
    return Parent(found["trace"], found["parent"]) if int(found["flags"], 16) & 1 else None


def request_spans(served: Served, parent: Parent) -> list[Span]:
    error = str(served.status) if served.status >= 500 else None
    attributes: Attributes = {
        "http.request.method": served.method,
        "http.route": served.route,
        "http.response.status_code": served.status,
        "client.address": served.client_ip,
        "error.type": error,
        "correlation_id": served.correlation_id,
        "request_id": served.request_id,
    }
    span_id, times = span_id_for(served.request_id, "server"), (served.started_us, served.finished_us)
    return [Span(served.name, parent.trace_id, span_id, parent.span_id, *times, attributes, "server", error)]
