"""Ties what happens during a request to its correlation id: the server's log lines, and the HTTP server span."""

import logging
from collections.abc import Awaitable, Callable
from functools import partial

from counterfoil.clock import now_us
from counterfoil.gateway.client import Message, Send
from counterfoil.gateway.endpoints import route_of
from counterfoil.gateway.visit import Visit
from counterfoil.records.gate import LiveGate, may_be_real
from counterfoil.server.output import serving
from counterfoil.tracing.requests import Parent, Served, parent_from
from counterfoil.tracing.tracer import Tracing

logger = logging.getLogger("counterfoil.requests")

_POLLED = ("/api/health", "/api/health/ready", "/api/health/live", "/metrics")


class Witness:
    def __init__(self, gate: LiveGate, tracing: Tracing) -> None:
        self._gate = gate
        self._tracing = tracing
        self._wants_endings = tracing.has_server_spans or logger.isEnabledFor(logging.INFO)

    def watch(self, visit: Visit, send: Send, serve: Callable[[Send], Awaitable[None]]) -> Awaitable[None]:
        # It ends with the request's task, and so also covers what uvicorn logs of an exception.
        serving.set(partial(self._ids, visit))
        return self._to_the_end(visit, send, serve) if self._wants_endings else serve(send)

    async def _to_the_end(self, visit: Visit, send: Send, serve: Callable[[Send], Awaitable[None]]) -> None:
        status, parent = 500, None
        if self._tracing.has_server_spans and visit.path not in _POLLED:
            parent = parent_from(visit.headers.get("traceparent", ""))
            visit.otel_trace_id = parent.trace_id if parent else None

        def send_noted(message: Message) -> Awaitable[None]:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        try:
            await serve(send_noted)
        finally:
            self._note(visit, status, parent)

    def _note(self, visit: Visit, status: int, parent: Parent | None) -> None:
        route, times = visit.route or route_of(visit.path), (visit.timestamp_us, now_us())
        served = Served(
            visit.request_id, self._correlation_id(visit), visit.method, route, status, visit.client_ip, *times
        )
        if parent is not None:
            self._tracing.request(served, parent)
        level = logging.DEBUG if visit.path in _POLLED else logging.INFO
        if logger.isEnabledFor(level):
            duration_ms = round((served.finished_us - served.started_us) / 1000, 1)
            facts = {"method": visit.method, "route": route, "status": status, "duration_ms": duration_ms}
            logger.log(level, "Served", extra=facts | {"otel_trace_id": visit.otel_trace_id})

    def _ids(self, visit: Visit) -> dict[str, str]:
        return {"correlation_id": self._correlation_id(visit), "request_id": visit.request_id}

    def _correlation_id(self, visit: Visit) -> str:
        given = visit.labels.correlation_id
        if given == visit.request_id:
            return given
        return self._gate.current.knowing(*filter(may_be_real, visit.credentials())).text(given)
