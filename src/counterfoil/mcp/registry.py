"""Keeps track of the MCP servers and of the calls in progress on them."""

import asyncio
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager

from counterfoil.config.types import McpServer
from counterfoil.core.errors import HttpError
from counterfoil.gateway.client import ClientConnection, hung_up
from counterfoil.mcp.call import SESSION_HEADER, McpCall, Server, timed_out
from counterfoil.mcp.recorder import McpRecorder

_RECHECK_SECONDS = 5  # a change to a key is seen at once, but nothing announces its expiry
_REPLACED = "its settings changed"


class Watchdog:
    """Ends a call that times out, whose client hangs up, or whose key may no longer use the server."""

    def __init__(self, call: McpCall, server: Server, check: Callable[[], None]) -> None:
        self.call = call
        self.server = server
        self._check = check
        self._deadline = asyncio.timeout(server.settings.timeout_seconds)

    @asynccontextmanager
    async def guard(self, client: ClientConnection) -> AsyncIterator[None]:
        """Watch the call during the block, and interrupt the block with an `HttpError` to end it."""
        watchers = asyncio.create_task(self._until_hang_up(client)), asyncio.create_task(self._keep_checking())
        try:
            async with self._deadline:
                yield
        except TimeoutError:
            self.call.error = self.call.error or timed_out(self.server.settings)
            raise self.call.error from None
        finally:
            for watcher in watchers:
                watcher.cancel()

    def lift_deadline(self) -> None:
        if self.call.error is None and not self._deadline.expired():
            self._deadline.reschedule(None)

    def stop(self, error: HttpError) -> None:
        if self.call.error is None and not self._deadline.expired():
            self.call.error = error
            self._deadline.reschedule(0)

    def check(self) -> None:
        try:
            self._check()
        except HttpError as error:
            self.stop(error)

    async def _until_hang_up(self, client: ClientConnection) -> None:
        await client.wait_for_hang_up()
        self.stop(hung_up())

    async def _keep_checking(self) -> None:
        while True:
            await asyncio.sleep(_RECHECK_SECONDS)
            self.check()


class ServerRegistry:
    """The configured servers, and those that a reload replaced but that still have calls to finish."""

    def __init__(self, env: Mapping[str, str], recorder: McpRecorder) -> None:
        self._env = env
        self._recorder = recorder
        self.servers: dict[str, Server] = {}
        self.active: set[Watchdog] = set()
        self._replaced: set[Server] = set()
        self._closing: set[asyncio.Task[None]] = set()

    def load(self, configured: Sequence[McpServer]) -> None:
        old = self.servers
        self.servers = {
            each.name: old[each.name] if each.name in old and old[each.name].settings == each else self._new(each)
            for each in configured
        }
        for server in set(old.values()) - set(self.servers.values()):
            self._replaced.add(server)
            self._close_if_done(server)

    def server_for(self, call: McpCall) -> Server:
        """Return the call's server. Responses and cancellations for an open call go to its server, even if replaced."""
        session = call.headers.get(SESSION_HEADER)
        if self._replaced and session and call.info.method == "POST" and call.request_id is None:
            for watchdog in self.active:
                other = watchdog.call
                if (other.server_name, other.headers.get(SESSION_HEADER)) == (call.server_name, session):
                    return watchdog.server
        if call.server_name not in self.servers:
            message = "There is no MCP server of that name. GET /api/mcp/servers lists them."
            raise HttpError(404, "mcp_server_not_found", message)
        return self.servers[call.server_name]

    @contextmanager
    def track(self, watchdog: Watchdog) -> Iterator[None]:
        self.active.add(watchdog)
        try:
            yield
        finally:
            self.active.remove(watchdog)
            if watchdog.server in self._replaced:
                self._close_if_done(watchdog.server)

    async def close(self) -> None:
        servers = (*self.servers.values(), *self._replaced)
        await asyncio.gather(*(server.close("the gateway stopped") for server in servers), *self._closing)

    def _close_if_done(self, server: Server) -> None:
        watchdogs = [watchdog for watchdog in self.active if watchdog.server is server]
        if not watchdogs:
            self._replaced.remove(server)
            closing = asyncio.create_task(server.close(_REPLACED))
            self._closing.add(closing)
            closing.add_done_callback(self._closing.discard)
        elif all(watchdog.call.is_listening for watchdog in watchdogs):
            for watchdog in watchdogs:
                watchdog.stop(HttpError(503, "mcp_server_replaced", f"The server was stopped: {_REPLACED}."))

    def _new(self, settings: McpServer) -> Server:
        # A gateway with no such server never loads its code.
        if settings.url:
            from counterfoil.mcp.http_server import HttpServer

            return HttpServer(settings, settings.url, self._env)
        from counterfoil.mcp.stdio.server import StdioServer

        return StdioServer(settings, self._env, self._recorder)
