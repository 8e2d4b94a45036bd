"""Reads and checks what a client sends."""

import base64
from collections.abc import Collection
from contextlib import suppress

from counterfoil.config.types import McpServer
from counterfoil.errors import HttpError, Rejection
from counterfoil.gateway.client import Client
from counterfoil.gateway.visit import Visit
from counterfoil.tools.mcp.summary import kind_of
from counterfoil.wire import jsonrpc
from counterfoil.wire.jsonrpc import BadMessage, Message
from counterfoil.wire.jsontext import BadJson

_METHODS = ("GET", "POST", "DELETE")


def check_origin(visit: Visit, allowed: Collection[str]) -> None:
    """Our own origin is no exception: after DNS rebinding, any page's origin matches the Host header."""
    if (origin := visit.headers.get("origin")) is None:
        return
    if origin not in allowed:
        raise Rejection(403, "origin_not_allowed", "This Origin is not in allow_origins, under [security].")
    visit.reply_headers.append((b"access-control-expose-headers", b"mcp-session-id, mcp-protocol-version"))


async def read_message(client: Client, server: McpServer) -> Message | None:
    if client.visit.method not in _METHODS:
        allowed = ", ".join(_METHODS)
        raise HttpError(405, "method_not_allowed", f"An MCP endpoint takes {allowed}.", headers={"allow": allowed})
    if client.visit.method != "POST":
        return None
    if (body := await client.read_body(server.max_message_bytes)) is None:
        limit = f"{server.max_message_bytes:,}"
        raise HttpError(413, "request_too_large", f"The message is over this server's max_message_bytes, {limit}.")
    try:
        return jsonrpc.read_from_client(body)
    except BadJson as problem:
        code = "invalid_message" if isinstance(problem, BadMessage) else "invalid_json"
        raise HttpError(400, code, f"The request body {problem}.") from None


def check_headers(headers: dict[str, str], request: Message) -> None:
    """For a server that will never see the headers: whatever stands in front of the gateway may have relied on them."""
    named_by = kind_of(request.method).named_by
    in_body = {
        "mcp-protocol-version": request.meta(jsonrpc.PROTOCOL_VERSION),
        "mcp-method": request.method,
        "mcp-name": request.param(named_by) if named_by else None,
    }
    for name, value in in_body.items():
        if value is not None and name in headers and _decoded(headers[name]) != value:
            raise HttpError(400, "header_mismatch", f"The header `{name}` does not match the body.")


def _decoded(value: str) -> str:
    if value.startswith("=?base64?") and value.endswith("?="):
        with suppress(ValueError):  # then it matches nothing
            return base64.b64decode(value[9:-2], validate=True).decode()
    return value
