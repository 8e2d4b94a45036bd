"""The proxy's own errors, and their shape on the wire."""

from types import MappingProxyType

from counterfoil.config.types import McpServer
from counterfoil.errors import HttpError
from counterfoil.tools.mcp.operation import Operation
from counterfoil.wire import jsonrpc

_CODES = MappingProxyType(
    {
        "invalid_json": jsonrpc.PARSE_ERROR,
        "header_mismatch": jsonrpc.HEADER_MISMATCH,
        "mcp_timeout": jsonrpc.REQUEST_TIMEOUT,
    }
)


def as_json_rpc(error: HttpError, operation: Operation) -> bytes:
    """MCP clients show the message of this shape, and of no other."""
    code = _CODES.get(error.code, jsonrpc.INTERNAL_ERROR if error.status >= 500 else jsonrpc.INVALID_REQUEST)
    data = {"code": error.code, "request_id": operation.visit.request_id}
    return jsonrpc.error(operation.request_id, code, error.message, data)


def server_failed(server: McpServer, code: str, what: str) -> HttpError:
    return HttpError(502, code, f"MCP server `{server.name}` {what}.")


def too_large(server: McpServer) -> HttpError:
    what = f"sent a message over its max_message_bytes, {server.max_message_bytes:,}"
    return server_failed(server, "mcp_reply_too_large", what)


def timed_out(server: McpServer) -> HttpError:
    message = f"MCP server `{server.name}` did not finish within its timeout_seconds, {server.timeout_seconds:g}."
    return HttpError(504, "mcp_timeout", message)


def no_such_session() -> HttpError:
    return HttpError(404, "mcp_session_not_found", "This key has no such session. Start afresh with `initialize`.")


def cancelled() -> HttpError:
    return HttpError(499, "mcp_cancelled", "The client cancelled the request.")
