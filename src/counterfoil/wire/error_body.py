"""The gateway's own errors, in the formats that the providers' SDKs understand."""

from types import MappingProxyType

from counterfoil.core.errors import HttpError
from counterfoil.wire import jsontext

_TYPES = MappingProxyType(
    {
        401: "authentication_error",
        403: "permission_error",
        404: "not_found_error",
        413: "request_too_large",
        429: "rate_limit_error",
        504: "timeout_error",
    }
)


def error_type(status: int) -> str:
    return _TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")


def error_body(error: HttpError, request_id: str) -> bytes:
    """Return an error in OpenAI's format."""
    return jsontext.dumps({"error": _detail(error) | {"param": error.param, "error_id": request_id}})


def anthropic_error_body(error: HttpError, request_id: str) -> bytes:
    """Return an error in Anthropic's format."""
    return jsontext.dumps({"type": "error", "error": _detail(error), "request_id": request_id})


def _detail(error: HttpError) -> dict[str, str]:
    return {"type": error_type(error.status), "message": error.message, "code": error.code}
