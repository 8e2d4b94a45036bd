"""Ties a session to the key that opened it. The proof is in the id, so it holds on every node and takes no memory."""

import hmac
from collections.abc import Callable

from counterfoil.config.types import McpServer
from counterfoil.tools.mcp.errors import no_such_session
from counterfoil.tools.mcp.operation import SESSION_HEADER, Operation


class SessionIds:
    def __init__(self, keyed_hash: Callable[[str], str]) -> None:
        self._keyed_hash = keyed_hash

    def for_client(self, operation: Operation, server: McpServer, session: str) -> str:
        seal = self._keyed_hash("\n".join(("MCP session", server.name, server.url or "", operation.owner, session)))
        return f"{session}.{seal}"

    def for_server(self, operation: Operation, server: McpServer) -> str | None:
        if not (given := operation.headers.get(SESSION_HEADER)):
            return None
        session = given.rpartition(".")[0]
        if not hmac.compare_digest(given.encode(), self.for_client(operation, server, session).encode()):
            raise no_such_session()
        return session
