"""The servers that are set up, and those that a reload has replaced but that still have work to finish."""

import asyncio
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from counterfoil.config.types import McpServer
from counterfoil.core.errors import HttpError
from counterfoil.mcp.call import SESSION_HEADER, McpCall, Server
from counterfoil.mcp.recorder import McpRecorder
from counterfoil.mcp.watchdog import Watchdog

_REPLACED = "its settings changed"


class ServerRegistry:
    def __init__(self, env: Mapping[str, str], rows: McpRecorder) -> None:
        self._env = env
        self._rows = rows
        self.servers: dict[str, Server] = {}
        self.under_way: set[Watchdog] = set()
        self._replaced: set[Server] = set()
        self._closing: set[asyncio.Task[None]] = set()

    def load(self, wanted: Sequence[McpServer]) -> None:
        old = self.servers
        self.servers = {
            each.name: old[each.name] if each.name in old and old[each.name].settings == each else self._new(each)
            for each in wanted
        }
        for server in set(old.values()) - set(self.servers.values()):
            self._replaced.add(server)
            self._close_if_done(server)

    def server_for(self, operation: McpCall) -> Server:
        """An open operation on a replaced server may still need its client's answer, or be cancelled."""
        session = operation.headers.get(SESSION_HEADER)
        if self._replaced and session and operation.info.method == "POST" and operation.request_id is None:
            for watch in self.under_way:
                other = watch.operation
                if (other.server_name, other.headers.get(SESSION_HEADER)) == (operation.server_name, session):
                    return watch.server
        if operation.server_name not in self.servers:
            message = "There is no MCP server of that name. GET /api/mcp/servers lists them."
            raise HttpError(404, "mcp_server_not_found", message)
        return self.servers[operation.server_name]

    @contextmanager
    def busy_with(self, watch: Watchdog) -> Iterator[None]:
        self.under_way.add(watch)
        try:
            yield
        finally:
            self.under_way.remove(watch)
            if watch.server in self._replaced:
                self._close_if_done(watch.server)

    async def close(self) -> None:
        servers = (*self.servers.values(), *self._replaced)
        await asyncio.gather(*(server.close("the gateway stopped") for server in servers), *self._closing)

    def _close_if_done(self, server: Server) -> None:
        watches = [watch for watch in self.under_way if watch.server is server]
        if not watches:
            self._replaced.remove(server)
            closing = asyncio.create_task(server.close(_REPLACED))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
        elif all(watch.operation.is_standing for watch in watches):
            for watch in watches:
                watch.stop(HttpError(503, "mcp_server_replaced", f"The server was stopped: {_REPLACED}."))

    def _new(self, settings: McpServer) -> Server:
        # A gateway with no such server never loads its code.
        if settings.url:
            from counterfoil.mcp.http_server import HttpServer

            return HttpServer(settings, settings.url, self._env)
        from counterfoil.mcp.stdio.server import StdioServer

        return StdioServer(settings, self._env, self._rows)
