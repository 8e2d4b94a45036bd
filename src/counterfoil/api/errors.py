"""Turns exceptions into error responses, in the same format as the model routes."""

from collections.abc import Awaitable, Callable

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from counterfoil.core.errors import HttpError
from counterfoil.gateway.request_body import hung_up
from counterfoil.ledger.errors import Tampered
from counterfoil.store.database import DataError
from counterfoil.wire.error_body import error_body
from counterfoil.wire.jsontext import add_member


async def _error_response(request: Request, raised: Exception) -> Response:
    error = as_http_error(raised, request.url.path)
    body = error_body(error, request.state.info.request_id)
    if not request.url.path.startswith("/api/"):
        body = add_member(body, "detail", error.message)  # clients of /v1 and /sandbox read this field
    return Response(body, error.status, error.headers, media_type="application/json")


def handle_errors(app: FastAPI, handler: Callable[[Request, Exception], Awaitable[Response]] = _error_response) -> None:
    """Make `handler` respond to every exception that a route raises."""
    for kind in (HttpError, Tampered, DataError, RequestValidationError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, handler)


def as_http_error(raised: Exception, path: str) -> HttpError:
    """Return the error that the client sees for an exception raised at `path`."""
    match raised:
        case HttpError():
            return raised
        case RequestValidationError():
            # The value itself is left out: it may be a password.
            problem = raised.errors()[0]
            if problem["type"] == "json_invalid":
                return HttpError(400, "invalid_json", "The request body is not valid JSON.")
            location = (
                problem["loc"][1:] if path.startswith("/sandbox/") else problem["loc"][1:2]
            )  # only these bodies are nested
            field = ".".join(map(str, location or problem["loc"])).encode(errors="replace").decode()[:100]
            reason = problem["msg"].removeprefix("Value error, ")
            return HttpError(422, "invalid_request", f"`{field}`: {reason}.", param=field)
        case HTTPException(status_code=404):
            is_api_path = path.startswith(("/api/", "/v1/", "/sandbox/"))
            hint = "" if is_api_path else " Model routes are under /v1: check the client's base URL."
            return HttpError(404, "unknown_route", f"There is no such route.{hint}")
        case HTTPException():
            return HttpError(raised.status_code, "invalid_request", f"{raised.detail}.", headers=raised.headers)
        case Tampered():
            return HttpError(500, "ledger_broken", f"{raised} Run `counterfoil verify`.")
        case DataError():
            return HttpError(500, "database_refused", "The database refused the change, so none of it was made.")
        case ClientDisconnect():
            return hung_up()
    return HttpError(500, "internal_error", "Counterfoil failed on this request. The server's output has the details.")
