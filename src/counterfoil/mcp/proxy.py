"""Reads and checks what a client sends.

The way of an operation at /servers/{name}/mcp: admit, relay, record.
"""

import asyncio
import re
from collections.abc import Callable, Collection, Mapping
from functools import partial

from counterfoil.config import Config
from counterfoil.config.types import McpServer
from counterfoil.core.errors import HttpError, Rejection
from counterfoil.gateway.client import ClientConnection, error_headers
from counterfoil.gateway.ports import Sink
from counterfoil.gateway.recorder import internal_error
from counterfoil.gateway.request_info import RequestInfo
from counterfoil.mcp import call
from counterfoil.mcp.call import Admission, McpCall, Server
from counterfoil.mcp.recorder import McpRecorder
from counterfoil.mcp.registry import ServerRegistry
from counterfoil.mcp.relay import Relay
from counterfoil.mcp.sessions import Resumptions, SessionIds
from counterfoil.mcp.watchdog import Watchdog
from counterfoil.records.privacy import LivePrivacyFilter
from counterfoil.records.record import Caller
from counterfoil.wire import jsonrpc, sse
from counterfoil.wire.jsonrpc import BadMessage, Message
from counterfoil.wire.jsontext import BadJson, JsonObject

_METHODS = ("GET", "POST", "DELETE")


def check_origin(info: RequestInfo, allowed: Collection[str]) -> None:
    """Our own origin is no exception: after DNS rebinding, any page's origin matches the Host header."""
    if (origin := info.headers.get("origin")) is None:
        return
    if origin not in allowed:
        raise Rejection(403, "origin_not_allowed", "This Origin is not in allow_origins, under [security].")
    info.response_headers.append((b"access-control-expose-headers", b"mcp-session-id, mcp-protocol-version"))


async def read_message(client: ClientConnection, server: McpServer) -> Message | None:
    if client.info.method not in _METHODS:
        allowed = ", ".join(_METHODS)
        raise HttpError(405, "method_not_allowed", f"An MCP endpoint takes {allowed}.", headers={"allow": allowed})
    if client.info.method != "POST":
        return None
    if (body := await client.read_body(server.max_message_bytes)) is None:
        limit = f"{server.max_message_bytes:,}"
        raise HttpError(413, "request_too_large", f"The message is over this server's max_message_bytes, {limit}.")
    try:
        return jsonrpc.read_from_client(body)
    except BadJson as problem:
        code = "invalid_message" if isinstance(problem, BadMessage) else "invalid_json"
        raise HttpError(400, code, f"The request body {problem}.") from None


_PATH = re.compile(r"/servers/([^/]+)/mcp/?")
_INTERRUPTED = HttpError(503, "interrupted", "The operation was interrupted: the gateway stopped before it ended.")


class McpProxy:
    def __init__(
        self,
        config: Config,
        env: Mapping[str, str],
        privacy: LivePrivacyFilter,
        admission: Admission,
        sink: Sink,
        keyed_hash: Callable[[str], str],
    ) -> None:
        self._origins = config.security.allow_origins
        self._admission = admission
        self._rows = McpRecorder(privacy, sink)
        self._sessions = SessionIds(keyed_hash)
        self._resumptions = Resumptions(self._rows)
        self._relay = Relay(self._rows, self._sessions, self._resumptions)
        self._registry = ServerRegistry(env, self._rows)
        self.load(config)

    def load(self, config: Config) -> None:
        """Call it on the event loop. If it raises `ConfigError`, nothing has changed."""
        self._registry.load(config.mcp_servers)

    async def serve(self, client: ClientConnection) -> None:
        info, found = client.info, _PATH.fullmatch(client.info.path)
        if found is None:
            return await client.send_error(HttpError(404, "unknown_route", "An MCP server is at /servers/{name}/mcp."))
        operation = McpCall.open(info, found[1])
        try:
            await self._identify(operation)
            info.route = "/servers/{name}/mcp"
            return await self._carry(client, operation, await self._admit(client, operation))
        except HttpError as known:
            error = known
        except asyncio.CancelledError:
            error = _INTERRUPTED  # only a shutdown cancels an operation, and it waits for this exit
        except Exception as bug:  # noqa: BLE001 - whatever ends an operation, it leaves a record
            error = internal_error(info, bug)
        owes_an_answer = operation.request_id is not None and (operation.is_standing or not operation.is_recorded)
        await self._rows.end(operation, error)
        body = call.as_json_rpc(error, operation)
        if not client.has_started:
            await client.send_response(error.status, error_headers(error), body)
        elif not client.is_writing:
            await client.write(sse.event(body, "message") if owes_an_answer else b"", more=False)
        return None

    def listing(self, caller: Caller) -> list[JsonObject]:
        """A login or an auditor uses no server, and is shown them all."""
        sees_all = not caller.key_id or caller.role == "auditor"
        return [
            {
                "name": name,
                "kind": "http" if server.settings.url else "stdio",
                "path": f"/servers/{name}/mcp",
                "health": "unknown" if server.trouble is None else "down" if server.trouble else "up",
                "error": server.trouble or None,
                "processes": server.process_count,
            }
            for name, server in self._registry.servers.items()
            if sees_all or self._admission.may_use_server(caller, name)
        ]

    def cut_stopped_operations(self) -> None:
        for watch in self._registry.under_way:
            watch.check()

    def leave(self) -> None:
        """Ends the streams that would never end by themselves, so that a shutdown need not wait for them."""
        for watch in self._registry.under_way:
            if watch.operation.is_standing:
                watch.stop(_INTERRUPTED)

    async def close(self) -> None:
        await self._resumptions.close(_INTERRUPTED)
        await self._registry.close()
        self._rows.close()

    async def _identify(self, operation: McpCall) -> None:
        check_origin(operation.info, self._origins)
        try:
            operation.caller = await self._admission.identify(operation.info)
        except HttpError:
            operation.is_recorded = True  # by the door, as on every route
            raise

    async def _admit(self, client: ClientConnection, operation: McpCall) -> Server:
        name = operation.server_name
        self._admission.check_server(operation, name)
        operation.message = await read_message(client, self._registry.server_for(operation).settings)
        if operation.is_limited:
            await self._admission.check_budget(operation)
            await self._admission.admit(operation)
        # Both the key and the servers may have changed while the body came.
        self._admission.check_server(operation, name)
        server = self._registry.server_for(operation)
        operation.secrets = server.settings.secrets
        operation.session = self._sessions.for_server(operation, server.settings)
        return server

    async def _carry(self, client: ClientConnection, operation: McpCall, server: Server) -> None:
        self._rows.begin(operation)
        if operation.session and operation.message and operation.method == jsonrpc.CANCELLED:
            self._cancel(operation, jsonrpc.as_id(operation.message.param("requestId")))
        watch = Watchdog(operation, server, partial(self._admission.check_server, operation, operation.server_name))
        with self._registry.busy_with(watch):
            try:
                async with watch.guarding(client):
                    reply = await server.send(operation)
                    try:
                        await self._relay.carry(operation, server.settings, reply, client, watch.lift_deadline)
                    finally:
                        reply.close()
            finally:
                if operation.verdict and operation.request_id is not None and operation.answer is None:
                    server.give_up(operation)

    def _cancel(self, notice: McpCall, request_id: jsonrpc.Id | None) -> None:
        """A server need not answer a request that is cancelled, so its row cannot wait for one."""
        self._resumptions.cancel(notice, request_id)
        for watch in self._registry.under_way:
            other = watch.operation
            in_session = (other.server_name, other.session) == (notice.server_name, notice.session)
            if in_session and request_id is not None and other.request_id == request_id:
                watch.stop(call.cancelled())
