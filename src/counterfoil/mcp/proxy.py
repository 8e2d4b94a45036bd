"""Handles a request to /servers/{name}/mcp: admit it, relay it and record it."""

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
from counterfoil.mcp.call import Admission, McpCall, Server, as_json_rpc, cancelled
from counterfoil.mcp.recorder import McpRecorder
from counterfoil.mcp.registry import ServerRegistry, Watchdog
from counterfoil.mcp.relay import Relay, Resumptions, SessionIds
from counterfoil.records.privacy import LivePrivacyFilter
from counterfoil.records.record import Caller
from counterfoil.wire import jsonrpc, sse
from counterfoil.wire.jsonrpc import BadMessage, Message
from counterfoil.wire.jsontext import BadJson, JsonObject

_METHODS = ("GET", "POST", "DELETE")
_PATH = re.compile(r"/servers/([^/]+)/mcp/?")
_INTERRUPTED = HttpError(503, "interrupted", "The call was interrupted: the gateway stopped before it ended.")


class McpProxy:
    """Serves all configured MCP servers to callers with a Counterfoil key."""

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
        self._recorder = McpRecorder(privacy, sink)
        self._sessions = SessionIds(keyed_hash)
        self._resumptions = Resumptions(self._recorder)
        self._relay = Relay(self._recorder, self._sessions, self._resumptions)
        self._registry = ServerRegistry(env, self._recorder)
        self.load(config)

    def load(self, config: Config) -> None:
        """Apply a new config, on the event loop. If this raises `ConfigError`, nothing has changed."""
        self._registry.load(config.mcp_servers)

    async def serve(self, client: ClientConnection) -> None:
        info, match = client.info, _PATH.fullmatch(client.info.path)
        if match is None:
            return await client.send_error(HttpError(404, "unknown_route", "An MCP server is at /servers/{name}/mcp."))
        call = McpCall.open(info, match[1])
        try:
            await self._identify(call)
            info.route = "/servers/{name}/mcp"
            return await self._forward(client, call, await self._admit(client, call))
        except HttpError as known:
            error = known
        except asyncio.CancelledError:
            error = _INTERRUPTED  # only a shutdown cancels a call, and it waits for this exit
        except Exception as bug:  # noqa: BLE001 - whatever ends a call, it leaves a record
            error = internal_error(info, bug)
        owes_response = call.request_id is not None and (call.is_listening or not call.is_recorded)
        await self._recorder.end(call, error)
        body = as_json_rpc(error, call)
        if not client.has_started:
            await client.send_response(error.status, error_headers(error), body)
        elif not client.is_writing:
            await client.write(sse.event(body, "message") if owes_response else b"", more=False)
        return None

    def listing(self, caller: Caller) -> list[JsonObject]:
        """List the servers that the caller may use. Logins and auditors use none, and see them all."""
        sees_all = not caller.key_id or caller.role == "auditor"
        return [
            {
                "name": name,
                "kind": "http" if server.settings.url else "stdio",
                "path": f"/servers/{name}/mcp",
                "health": "unknown" if server.failure is None else "down" if server.failure else "up",
                "error": server.failure or None,
                "processes": server.process_count,
            }
            for name, server in self._registry.servers.items()
            if sees_all or self._admission.may_use_server(caller, name)
        ]

    def cut_stopped_calls(self) -> None:
        for watchdog in self._registry.active:
            watchdog.check()

    def end_listeners(self) -> None:
        """End the streams that never end by themselves, so that a shutdown need not wait for them."""
        for watchdog in self._registry.active:
            if watchdog.call.is_listening:
                watchdog.stop(_INTERRUPTED)

    async def close(self) -> None:
        await self._resumptions.close(_INTERRUPTED)
        await self._registry.close()
        self._recorder.close()

    async def _identify(self, call: McpCall) -> None:
        check_origin(call.info, self._origins)
        try:
            call.caller = await self._admission.identify(call.info)
        except HttpError:
            call.is_recorded = True  # by the authenticator, as on every route
            raise

    async def _admit(self, client: ClientConnection, call: McpCall) -> Server:
        name = call.server_name
        self._admission.check_server(call, name)
        call.message = await read_message(client, self._registry.server_for(call).settings)
        if call.is_limited:
            await self._admission.check_budget(call)
            await self._admission.admit(call)
        # Both the key and the servers may have changed while the body was read.
        self._admission.check_server(call, name)
        server = self._registry.server_for(call)
        call.secrets = server.settings.secrets
        call.session = self._sessions.for_server(call, server.settings)
        return server

    async def _forward(self, client: ClientConnection, call: McpCall, server: Server) -> None:
        self._recorder.begin(call)
        if call.session and call.message and call.method == jsonrpc.CANCELLED:
            self._cancel(call, jsonrpc.as_id(call.message.param("requestId")))
        watchdog = Watchdog(call, server, partial(self._admission.check_server, call, call.server_name))
        with self._registry.track(watchdog):
            try:
                async with watchdog.guard(client):
                    response = await server.send(call)
                    try:
                        await self._relay.forward(call, server.settings, response, client, watchdog.lift_deadline)
                    finally:
                        response.close()
            finally:
                if call.error and call.request_id is not None and call.rpc_response is None:
                    server.abandon(call)

    def _cancel(self, cancellation: McpCall, request_id: jsonrpc.Id | None) -> None:
        """End a cancelled request now. The server need not respond to it, so its record cannot wait."""
        self._resumptions.cancel(cancellation, request_id)
        for watchdog in self._registry.active:
            other = watchdog.call
            in_session = (other.server_name, other.session) == (cancellation.server_name, cancellation.session)
            if in_session and request_id is not None and other.request_id == request_id:
                watchdog.stop(cancelled())


def check_origin(info: RequestInfo, allowed: Collection[str]) -> None:
    """Refuse an unlisted origin, even our own: after DNS rebinding, any page's origin matches the Host header."""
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
