"""Everything known so far about one HTTP request to an MCP server.

The proxy's own errors, and their shape on the wire.

What the proxy needs from the rest of the program, and from each kind of server.
"""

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


@dataclass(slots=True, eq=False)
class McpCall:
    info: RequestInfo
    server_name: str
    headers: dict[str, str]  # as they came. The visit's are without the content that some of them carry
    caller: Caller = field(default_factory=Caller)
    started: float = field(default_factory=time.monotonic)
    secrets: tuple[str, ...] = ()  # the server's

    message: Message | None = None
    session: str | None = None  # as the server knows it
    record: OpenRecord | None = None  # set once its provisional record is written

    status: int | None = None
    response_headers: dict[str, str] = field(default_factory=dict)
    answer: Message | None = None
    verdict: HttpError | None = None  # why the gateway ended it
    is_recorded: bool = False

    @classmethod
    def open(cls, info: RequestInfo, server_name: str) -> "McpCall":
        """From here on no row can keep an argument as a header, not even the row of a wrong key."""
        headers = info.headers
        info.headers = {
            name: "***" if name == "mcp-name" or name.startswith("mcp-param-") else value
            for name, value in headers.items()
        }
        return cls(info, server_name, headers)

    @property
    def owner(self) -> str:
        """Trials share their submitter's key id, but not each other's sessions."""
        return f"{self.caller.key_id}:{self.info.lease or ''}"

    @property
    def method(self) -> str | None:
        return self.message.method if self.message else None

    @property
    def request_id(self) -> Id | None:
        """Set if the client waits for an answer."""
        return self.message.id if self.message and self.message.is_request else None

    @property
    def is_limited(self) -> bool:
        """The rest keeps a session alive or winds it up, which a client at its limit must still be able to do."""
        return self.request_id is not None and self.method != "ping"

    @property
    def is_handshake(self) -> bool:
        return self.method in ("initialize", "server/discover")

    @property
    def is_standing(self) -> bool:
        """Whether it opens a stream for whatever the server may have to say, for as long as the client likes."""
        return self.info.method == "GET" or self.method == "subscriptions/listen"


_CODES = MappingProxyType(
    {
        "invalid_json": jsonrpc.PARSE_ERROR,
        "header_mismatch": jsonrpc.HEADER_MISMATCH,
        "mcp_timeout": jsonrpc.REQUEST_TIMEOUT,
    }
)


def as_json_rpc(error: HttpError, operation: McpCall) -> bytes:
    """MCP clients show the message of this shape, and of no other."""
    code = _CODES.get(error.code, jsonrpc.INTERNAL_ERROR if error.status >= 500 else jsonrpc.INVALID_REQUEST)
    data = {"code": error.code, "request_id": operation.info.request_id}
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


class Admission(Protocol):
    """Each check raises `HttpError` to refuse."""

    async def identify(self, info: RequestInfo) -> Caller: ...

    def may_use_server(self, caller: Caller, name: str, /) -> bool: ...

    def check_server(self, operation: McpCall, name: str, /) -> None:
        """Asked again and again while the operation lasts."""

    async def admit(self, operation: McpCall, /) -> None:
        """Counts it against the key's rate limit."""

    async def check_budget(self, operation: McpCall, /) -> None: ...


class Server(Protocol):
    """Speaks streamable HTTP, whatever is behind it."""

    settings: McpServer
    trouble: str | None  # why it is down, or "" while it is up. None until it has been tried

    @property
    def process_count(self) -> int | None: ...

    async def send(self, operation: McpCall) -> ProviderResponse:
        """Returns when the reply's headers have come. Raises `HttpError` if they never do."""

    def give_up(self, operation: McpCall) -> None:
        """Says that the gateway has ended a request that the server may still be working on."""

    async def close(self, reason: str) -> None: ...
