"""Applies the rule of a route, before its body is read. A change that is refused leaves an audit row too."""

from collections.abc import Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute

from counterfoil.api.errors import as_http_error
from counterfoil.api.rules import RULES, Rule
from counterfoil.errors import HttpError, Rejection
from counterfoil.gateway.client import Message
from counterfoil.records.record import Caller


class GuardedRoute(APIRoute):
    max_body: int | None = 1 << 20  # None for a route that reads its body as a stream

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        (method,) = self.methods or ["GET"]
        rule = RULES[f"{method} {self.path_format}"]

        async def guarded(request: Request) -> Response:
            backend, visit = request.app.state.backend, request.state.visit
            visit.route, request.state.usual_status = self.path_format, self.status_code or 200
            caller = request.state.caller = Caller() if rule is Rule.ANYONE else await backend.door.identify(visit)
            try:
                if not rule.admits(caller):
                    raise HttpError(403, "permission_denied", f"This needs {rule.value}.")
                return await handle(await _with_limited_body(request, self.max_body) if self.max_body else request)
            except Rejection:
                raise  # the door has recorded it
            except Exception as raised:
                error = as_http_error(raised, visit.path)
                if error.status == 403 or (method != "GET" and rule is not Rule.ANYONE):
                    backend.refusals.of_operation(visit, caller, error)
                raise

        return guarded


async def limited_body(request: Request, limit: int) -> bytes:
    body = bytearray()
    async for piece in request.stream():
        body += piece
        if len(body) > limit:
            raise HttpError(413, "request_too_large", f"The request body is over the limit of {limit >> 20} MiB.")
    return bytes(body)


async def _with_limited_body(request: Request, limit: int) -> Request:
    body = await limited_body(request, limit)

    async def receive() -> Message:
        return {"type": "http.request", "body": body}

    # Every body here is JSON, also when `curl -d` calls it a form.
    headers = [header for header in request.scope["headers"] if header[0] != b"content-type"]
    return Request({**request.scope, "headers": [*headers, (b"content-type", b"application/json")]}, receive)
