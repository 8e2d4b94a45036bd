"""The way of an operation at /servers/{name}/mcp: admit, relay, record."""

import asyncio
import re
from collections.abc import Callable, Mapping
from functools import partial

from counterfoil.config import Config
from counterfoil.errors import HttpError
from counterfoil.gateway.client import Client, headers_of
from counterfoil.gateway.ports import Sink
from counterfoil.gateway.recorder import internal_error
from counterfoil.records.gate import LiveGate
from counterfoil.records.record import Caller
from counterfoil.tools.mcp import errors, intake
from counterfoil.tools.mcp.fleet import Fleet
from counterfoil.tools.mcp.operation import Operation
from counterfoil.tools.mcp.ports import Admission, Server
from counterfoil.tools.mcp.relay import Relay
from counterfoil.tools.mcp.resumption import Resumptions
from counterfoil.tools.mcp.rows import Rows
from counterfoil.tools.mcp.sessions import SessionIds
from counterfoil.tools.mcp.watch import Watch
from counterfoil.wire import jsonrpc, sse
from counterfoil.wire.jsontext import JsonObject

_PATH = re.compile(r"/servers/([^/]+)/mcp/?")
_INTERRUPTED = HttpError(503, "interrupted", "The operation was interrupted: the gateway stopped before it ended.")


class McpProxy:
    def __init__(
        self,
        config: Config,
        env: Mapping[str, str],
        gate: LiveGate,
        admission: Admission,
        sink: Sink,
        keyed_hash: Callable[[str], str],
    ) -> None:
        self._origins = config.security.allow_origins
        self._admission = admission
        self._rows = Rows(gate, sink)
        self._sessions = SessionIds(keyed_hash)
        self._resumptions = Resumptions(self._rows)
        self._relay = Relay(self._rows, self._sessions, self._resumptions)
        self._fleet = Fleet(env, self._rows)
        self.load(config)

    def load(self, config: Config) -> None:
        """Call it on the event loop. If it raises `ConfigError`, nothing has changed."""
        self._fleet.load(config.mcp_servers)

    async def serve(self, client: Client) -> None:
        visit, found = client.visit, _PATH.fullmatch(client.visit.path)
        if found is None:
            return await client.refuse(HttpError(404, "unknown_route", "An MCP server is at /servers/{name}/mcp."))
        operation = Operation.open(visit, found[1])
        try:
            await self._identify(operation)
            visit.route = "/servers/{name}/mcp"
            return await self._carry(client, operation, await self._admit(client, operation))
        except HttpError as known:
            error = known
        except asyncio.CancelledError:
            error = _INTERRUPTED  # only a shutdown cancels an operation, and it waits for this exit
        except Exception as bug:  # noqa: BLE001 - whatever ends an operation, it leaves a record
            error = internal_error(visit, bug)
        owes_an_answer = operation.request_id is not None and (operation.is_standing or not operation.is_recorded)
        await self._rows.end(operation, error)
        body = errors.as_json_rpc(error, operation)
        if not client.has_head:
            await client.reply(error.status, headers_of(error), body)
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
            for name, server in self._fleet.servers.items()
            if sees_all or self._admission.may_use_server(caller, name)
        ]

    def cut_stopped_operations(self) -> None:
        for watch in self._fleet.under_way:
            watch.check()

    def leave(self) -> None:
        """Ends the streams that would never end by themselves, so that a shutdown need not wait for them."""
        for watch in self._fleet.under_way:
            if watch.operation.is_standing:
                watch.stop(_INTERRUPTED)

    async def close(self) -> None:
        await self._resumptions.close(_INTERRUPTED)
        await self._fleet.close()
        self._rows.close()

    async def _identify(self, operation: Operation) -> None:
        intake.check_origin(operation.visit, self._origins)
        try:
            operation.caller = await self._admission.identify(operation.visit)
        except HttpError:
            operation.is_recorded = True  # by the door, as on every route
            raise

    async def _admit(self, client: Client, operation: Operation) -> Server:
        name = operation.server_name
        self._admission.check_server(operation, name)
        operation.message = await intake.read_message(client, self._fleet.server_for(operation).settings)
        if operation.is_limited:
            await self._admission.check_budget(operation)
            await self._admission.admit(operation)
        # Both the key and the servers may have changed while the body came.
        self._admission.check_server(operation, name)
        server = self._fleet.server_for(operation)
        operation.secrets = server.settings.secrets
        operation.session = self._sessions.for_server(operation, server.settings)
        return server

    async def _carry(self, client: Client, operation: Operation, server: Server) -> None:
        self._rows.begin(operation)
        if operation.session and operation.message and operation.method == jsonrpc.CANCELLED:
            self._cancel(operation, jsonrpc.as_id(operation.message.param("requestId")))
        watch = Watch(operation, server, partial(self._admission.check_server, operation, operation.server_name))
        with self._fleet.busy_with(watch):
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

    def _cancel(self, notice: Operation, request_id: jsonrpc.Id | None) -> None:
        """A server need not answer a request that is cancelled, so its row cannot wait for one."""
        self._resumptions.cancel(notice, request_id)
        for watch in self._fleet.under_way:
            other = watch.operation
            in_session = (other.server_name, other.session) == (notice.server_name, notice.session)
            if in_session and request_id is not None and other.request_id == request_id:
                watch.stop(errors.cancelled())
