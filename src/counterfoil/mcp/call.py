"""The types of the MCP proxy: a call, its errors, and the interfaces to admission and to servers."""

import time
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Protocol

from counterfoil.config.types import McpServer
from counterfoil.core.errors import HttpError
from counterfoil.gateway.recorder import OpenRecord
from counterfoil.gateway.request_info import RequestInfo
from counterfoil.records.record import Caller
from counterfoil.upstream.base import ProviderResponse
from counterfoil.wire import jsonrpc
from counterfoil.wire.jsonrpc import Id, Message

SESSION_HEADER = "mcp-session-id"
_CODES = MappingProxyType(
    {
        "invalid_json": jsonrpc.PARSE_ERROR,
        "header_mismatch": jsonrpc.HEADER_MISMATCH,
        "mcp_timeout": jsonrpc.REQUEST_TIMEOUT,
    }
)


@dataclass(slots=True, eq=False)
class McpCall:
    """One HTTP request to an MCP server, and what is known about it so far."""

    info: RequestInfo
    server_name: str
    headers: dict[str, str]  # as received, whereas `info.headers` has arguments masked
    caller: Caller = field(default_factory=Caller)
    started: float = field(default_factory=time.monotonic)
    secrets: tuple[str, ...] = ()  # the server's

    message: Message | None = None
    session: str | None = None  # as the server knows it
    record: OpenRecord | None = None  # set once its provisional record is written

    status: int | None = None
    response_headers: dict[str, str] = field(default_factory=dict)
    rpc_response: Message | None = None
    error: HttpError | None = None  # why the gateway ended it
    is_recorded: bool = False

    @classmethod
    def open(cls, info: RequestInfo, server_name: str) -> "McpCall":
        """Start a call, and mask the headers that carry arguments, so that not even a refusal's record has them."""
        headers = info.headers
        info.headers = {
            name: "***" if name == "mcp-name" or name.startswith("mcp-param-") else value
            for name, value in headers.items()
        }
        return cls(info, server_name, headers)

    @property
    def owner(self) -> str:
        """Who owns the call's session. Trials share their submitter's key id, but not each other's sessions."""
        return f"{self.caller.key_id}:{self.info.lease or ''}"

    @property
    def method(self) -> str | None:
        return self.message.method if self.message else None

    @property
    def request_id(self) -> Id | None:
        """The JSON-RPC id, or None if the client expects no response."""
        return self.message.id if self.message and self.message.is_request else None

    @property
    def is_limited(self) -> bool:
        """Whether limits apply. A client at its limit must still be able to keep a session alive or end it."""
        return self.request_id is not None and self.method != "ping"

    @property
    def is_handshake(self) -> bool:
        return self.method in ("initialize", "server/discover")

    @property
    def is_listening(self) -> bool:
        """Whether the call opens a stream for the server's own messages, which has no time limit."""
        return self.info.method == "GET" or self.method == "subscriptions/listen"


def as_json_rpc(error: HttpError, call: McpCall) -> bytes:
    """Encode an error as JSON-RPC, the only form whose message MCP clients show."""
    code = _CODES.get(error.code, jsonrpc.INTERNAL_ERROR if error.status >= 500 else jsonrpc.INVALID_REQUEST)
    data = {"code": error.code, "request_id": call.info.request_id}
    return jsonrpc.error(call.request_id, code, error.message, data)


def server_failed(server: McpServer, code: str, problem: str) -> HttpError:
    return HttpError(502, code, f"MCP server `{server.name}` {problem}.")


def too_large(server: McpServer) -> HttpError:
    problem = f"sent a message over its max_message_bytes, {server.max_message_bytes:,}"
    return server_failed(server, "mcp_reply_too_large", problem)


def timed_out(server: McpServer) -> HttpError:
    message = f"MCP server `{server.name}` did not finish within its timeout_seconds, {server.timeout_seconds:g}."
    return HttpError(504, "mcp_timeout", message)


def no_such_session() -> HttpError:
    return HttpError(404, "mcp_session_not_found", "This key has no such session. Start a new one with `initialize`.")


def cancelled() -> HttpError:
    return HttpError(499, "mcp_cancelled", "The client cancelled the request.")


class Admission(Protocol):
    """Decides who may use an MCP server. Each refusal is an `HttpError`."""

    async def identify(self, info: RequestInfo) -> Caller: ...

    def may_use_server(self, caller: Caller, name: str, /) -> bool: ...

    def check_server(self, call: McpCall, name: str, /) -> None:
        """Refuse a caller who may not use the server. This is repeated while the call lasts."""

    async def admit(self, call: McpCall, /) -> None:
        """Count the call against the key's rate limit."""

    async def check_budget(self, call: McpCall, /) -> None: ...


class Server(Protocol):
    """An MCP server, seen as streamable HTTP whatever its real transport."""

    settings: McpServer
    failure: str | None  # why it is down, or "" while it is up. None until it has been tried

    @property
    def process_count(self) -> int | None: ...

    async def send(self, call: McpCall) -> ProviderResponse:
        """Return the response once its headers have arrived, or raise `HttpError`."""

    def abandon(self, call: McpCall) -> None:
        """Note that the gateway has ended a request that the server may still be working on."""

    async def close(self, reason: str) -> None: ...
