"""What the proxy needs from the rest of the program, and from each kind of server."""

from typing import Protocol

from counterfoil.config.types import McpServer
from counterfoil.gateway.ports import Reply
from counterfoil.gateway.visit import Visit
from counterfoil.records.record import Caller
from counterfoil.tools.mcp.operation import Operation


class Admission(Protocol):
    """Each check raises `HttpError` to refuse."""

    async def identify(self, visit: Visit) -> Caller: ...

    def may_use_server(self, caller: Caller, name: str, /) -> bool: ...

    def check_server(self, operation: Operation, name: str, /) -> None:
        """Asked again and again while the operation lasts."""

    async def admit(self, operation: Operation, /) -> None:
        """Counts it against the key's rate limit."""

    async def check_budget(self, operation: Operation, /) -> None: ...


class Server(Protocol):
    """Speaks streamable HTTP, whatever is behind it."""

    settings: McpServer
    trouble: str | None  # why it is down, or "" while it is up. None until it has been tried

    @property
    def process_count(self) -> int | None: ...

    async def send(self, operation: Operation) -> Reply:
        """Returns when the reply's headers have come. Raises `HttpError` if they never do."""

    def give_up(self, operation: Operation) -> None:
        """Says that the gateway has ended a request that the server may still be working on."""

    async def close(self, reason: str) -> None: ...
