"""The ASGI entry point: routing, CORS, and the log line and span of each request."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Collection
from contextlib import suppress
from functools import partial

from starlette.types import ASGIApp

from counterfoil.api.backend import Backend
from counterfoil.api.routers import routers_for
from counterfoil.console.paths import is_page
from counterfoil.core.clock import now_us
from counterfoil.core.errors import HttpError
from counterfoil.gateway.client import JSON, ClientConnection, Send
from counterfoil.gateway.pipeline import Pipeline
from counterfoil.gateway.request_body import Message, Receive
from counterfoil.gateway.request_info import TRACE_HEADERS, Networks, RawHeaders, RequestInfo, Scope, read_request_info
from counterfoil.mcp.proxy import McpProxy
from counterfoil.records.privacy import LivePrivacyFilter, looks_like_real_key
from counterfoil.server.process import serving
from counterfoil.store.logs import gaps
from counterfoil.tracing.spans import Parent, RequestSummary, parse_traceparent
from counterfoil.tracing.tracer import Tracing
from counterfoil.wire import jsontext
from counterfoil.wire.registry import get_registry

_EXPOSED_HEADERS = ", ".join((*TRACE_HEADERS, "x-correlation-id", "x-request-id", "retry-after", gaps.HEADER)).encode()
logger = logging.getLogger("counterfoil.requests")
_LIVENESS = "/api/health/live"
_PROBES = ("/api/health", "/api/health/ready", _LIVENESS)
_POLLED_PATHS = (*_PROBES, "/metrics")
_SDK_PATHS = ("/v1/logs", "/v1/policies", "/v1/systems", "/v1/stats", "/v1/verify", "/v1/health")


class RequestObserver:
    """Labels the server's log lines with a request's ids, and reports the finished request as a line and a span."""

    def __init__(self, privacy: LivePrivacyFilter, tracing: Tracing) -> None:
        self._privacy = privacy
        self._tracing = tracing
        self._is_enabled = tracing.has_server_spans or logger.isEnabledFor(logging.INFO)

    def watch(self, info: RequestInfo, send: Send, serve: Callable[[Send], Awaitable[None]]) -> Awaitable[None]:
        # The value lasts as long as the request's task, so it also labels uvicorn's log of an exception.
        serving.set(partial(self._ids, info))
        return self._serve_and_report(info, send, serve) if self._is_enabled else serve(send)

    async def _serve_and_report(self, info: RequestInfo, send: Send, serve: Callable[[Send], Awaitable[None]]) -> None:
        status, parent = 500, None
        if self._tracing.has_server_spans and info.path not in _POLLED_PATHS:
            parent = parse_traceparent(info.headers.get("traceparent", ""))
            info.otel_trace_id = parent.trace_id if parent else None

        def send_and_note_status(message: Message) -> Awaitable[None]:
            nonlocal status
            status = message.get("status", status)
            return send(message)

        try:
            await serve(send_and_note_status)
        finally:
            self._report(info, status, parent)

    def _report(self, info: RequestInfo, status: int, parent: Parent | None) -> None:
        route, times = info.route or get_registry().route_at(info.path), (info.timestamp_us, now_us())
        correlation_id = self._correlation_id(info)
        summary = RequestSummary(info.request_id, correlation_id, info.method, route, status, info.client_ip, *times)
        if parent is not None:
            self._tracing.request(summary, parent)
        level = logging.DEBUG if info.path in _POLLED_PATHS else logging.INFO
        if logger.isEnabledFor(level):
            duration_ms = round((summary.finished_us - summary.started_us) / 1000, 1)
            fields = {"method": info.method, "route": route, "status": status, "duration_ms": duration_ms}
            logger.log(level, "Served", extra=fields | {"otel_trace_id": info.otel_trace_id})

    def _ids(self, info: RequestInfo) -> dict[str, str]:
        return {"correlation_id": self._correlation_id(info), "request_id": info.request_id}

    def _correlation_id(self, info: RequestInfo) -> str:
        given = info.labels.correlation_id
        if given == info.request_id:
            return given
        return self._privacy.current.with_secrets(*filter(looks_like_real_key, info.credentials())).text(given)


def cors_headers(info: RequestInfo, allowed_origins: Collection[str]) -> RawHeaders:
    """Return the headers for a request with an Origin. Cookies are never allowed, so a page must send a key."""
    headers = [(b"access-control-expose-headers", _EXPOSED_HEADERS), (b"vary", b"origin")]
    if (origin := info.headers["origin"]) in allowed_origins:
        headers.append((b"access-control-allow-origin", origin.encode()))
    return headers


def preflight_headers(info: RequestInfo, allowed_origins: Collection[str]) -> RawHeaders | None:
    """Return the headers for a CORS preflight from an allowed origin, or None for any other request."""
    if info.method != "OPTIONS" or info.headers["origin"] not in allowed_origins:
        return None
    return [
        (b"access-control-allow-methods", b"GET, POST, PUT, PATCH, DELETE"),
        (b"access-control-allow-headers", info.headers.get("access-control-request-headers", "").encode()),
        (b"access-control-max-age", b"600"),
    ]


class _LazyApps:
    """The console and the parts of the API. Each is built for its first request, since a server uses few of them."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._apps: dict[tuple[str, ...] | None, ASGIApp] = {}  # by their routers, which are None for the console
        self._building = asyncio.Lock()

    async def find(self, path: str) -> ASGIApp:
        routers = None if is_page(path) else routers_for(path)
        if routers not in self._apps:
            async with self._building:
                if routers not in self._apps:
                    self._apps[routers] = await asyncio.to_thread(self._build, routers)
        return self._apps[routers]

    def _build(self, routers: tuple[str, ...] | None) -> ASGIApp:
        if routers is None:
            from counterfoil.console.app import build_console

            return build_console(self._backend)
        from counterfoil.api.app import build_api

        return build_api(self._backend, routers)


class AsgiRouter:
    """Sends model routes to the pipeline, MCP to its proxy, pages to the console, and the rest to the API."""

    def __init__(
        self,
        pipeline: Pipeline,
        mcp: McpProxy,
        backend: Backend,
        trusted_proxies: Networks,
        origins: Collection[str],
        observer: RequestObserver,
    ) -> None:
        self._origins = origins
        self._observer = observer
        self._pipeline = pipeline
        self._mcp = mcp
        self._backend = backend
        self._protocols = get_registry()
        self._apps = _LazyApps(backend)
        self._trusted_proxies = trusted_proxies

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        info = read_request_info(scope, self._trusted_proxies)
        await self._observer.watch(info, send, partial(self._serve, info, scope, receive))

    async def _serve(self, info: RequestInfo, scope: Scope, receive: Receive, send: Send) -> None:
        if "origin" in info.headers:
            info.response_headers += cors_headers(info, self._origins)
            if preflight := preflight_headers(info, self._origins):
                return await ClientConnection(info, receive, send).send_response(200, preflight, b"")
        if info.fault is not None:
            return await ClientConnection(info, receive, send).send_error(info.fault)
        is_under_v1 = info.path.startswith(("/v1/", "/v1beta/", "/v1beta1/")) and not info.path.startswith(_SDK_PATHS)
        if is_under_v1 or info.alias or self._protocols.endpoint_at(info.path):
            return await self._pipeline.serve(ClientConnection(info, receive, send, scope["state"]["socket"]))
        if info.path.startswith("/servers/"):
            return await self._mcp.serve(ClientConnection(info, receive, send))
        if info.path in _PROBES and (health := self._passed_probe(info, scope)):
            info.route = info.path
            return await ClientConnection(info, receive, send).send_response(200, [JSON], health)

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *info.response_headers]
            await send(message)

        scope["state"] = {"info": info}
        app = await self._apps.find(info.sent_path)
        return await app(scope, receive, send_with_headers)

    def _passed_probe(self, info: RequestInfo, scope: Scope) -> bytes | None:
        """Answer a health check without loading the API. One that fails, or has any input, is left to the API."""
        has_input = scope["query_string"] or "content-length" in info.headers or "transfer-encoding" in info.headers
        if info.method == "GET" and not has_input:
            with suppress(HttpError):
                return jsontext.dumps(self._backend.liveness() if info.path == _LIVENESS else self._backend.readiness())
        return None
