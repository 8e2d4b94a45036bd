"""Everything known so far about one HTTP request to an MCP server."""

import time
from dataclasses import dataclass, field

from counterfoil.errors import HttpError
from counterfoil.gateway.visit import Visit
from counterfoil.records.record import Caller, Record
from counterfoil.wire.jsonrpc import Id, Message

SESSION_HEADER = "mcp-session-id"


@dataclass(slots=True, eq=False)
class Operation:
    visit: Visit
    server_name: str
    headers: dict[str, str]  # as they came. The visit's are without the content that some of them carry
    caller: Caller = field(default_factory=Caller)
    started: float = field(default_factory=time.monotonic)
    secrets: tuple[str, ...] = ()  # the server's

    message: Message | None = None
    session: str | None = None  # as the server knows it
    opening: Record | None = None  # what stands if the process dies

    status: int | None = None
    reply_headers: dict[str, str] = field(default_factory=dict)
    answer: Message | None = None
    verdict: HttpError | None = None  # why the gateway ended it
    is_recorded: bool = False

    @classmethod
    def open(cls, visit: Visit, server_name: str) -> "Operation":
        """From here on no row can keep an argument as a header, not even the row of a wrong key."""
        headers = visit.headers
        visit.headers = {
            name: "***" if name == "mcp-name" or name.startswith("mcp-param-") else value
            for name, value in headers.items()
        }
        return cls(visit, server_name, headers)

    @property
    def owner(self) -> str:
        """Trials share their submitter's key id, but not each other's sessions."""
        return f"{self.caller.key_id}:{self.visit.lease or ''}"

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
        return self.visit.method == "GET" or self.method == "subscriptions/listen"
