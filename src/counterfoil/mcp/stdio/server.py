"""The processes of one stdio server: one for each session, or one that a key's clients share."""

import asyncio
import base64
import itertools
import math
import secrets
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress

from counterfoil.config.types import McpServer
from counterfoil.core.errors import HttpError
from counterfoil.mcp.call import SESSION_HEADER, McpCall, no_such_session, server_failed
from counterfoil.mcp.recorder import McpRecorder, get_method_spec
from counterfoil.mcp.stdio.channel import Channel, EmptyResponse, Process, ResponseQueue
from counterfoil.upstream.base import ProviderResponse
from counterfoil.wire import jsonrpc
from counterfoil.wire.jsonrpc import SUBSCRIPTION_ID, Id, Message, as_id

_MAX_BACKLOG = 256
_MIN_BACKOFF_SECONDS = 0.25
_MAX_BACKOFF_SECONDS = 30
_MAX_WAIT_SECONDS = 0.5  # a request waits for a backoff this short, and is refused during a longer one


class Session(Channel):
    """A process for one session alone, since a server keeps its client's state with the connection."""

    def __init__(self, settings: McpServer, process: Process, owner: str) -> None:
        super().__init__(settings, process, owner)
        self.session = secrets.token_hex(16)
        self._backlog: deque[Message] = deque()  # messages sent while the client had no stream open
        self._backlog_size = 0

    async def send(self, call: McpCall) -> ProviderResponse:
        if call.info.method == "DELETE":
            self.stop("the client ended its session")
            return EmptyResponse(200)
        if call.message is None:
            return await self._wait_for_response(self._open_listener(call))
        if call.request_id is not None and call.request_id in self._open:
            raise HttpError(400, "invalid_message", "A request with this id is still open in this session.")
        self._write(call.message.line)
        if call.request_id is None:
            return EmptyResponse(202)
        return await self._wait_for_response(self._expect(call.request_id, call))

    def cancel(self, request_id: Id) -> None:
        self.process.write(jsonrpc.cancellation(request_id))

    def _open_listener(self, call: McpCall) -> ResponseQueue:
        if older := self._open.get(None):
            older.end()  # its client has come back, perhaps before we saw it leave
        queue = self._expect(None, call)
        while self._backlog:
            queue.put(self._backlog.popleft())
        self._backlog_size = 0
        return queue

    def _route(self, message: Message) -> None:
        requests = [queue for key, queue in self._open.items() if key is not None and not queue.has_response]
        if message.is_response:
            if message.id is not None and (queue := self._open.get(message.id)):
                queue.put(message)
        elif message.method == jsonrpc.PROGRESS:
            for queue in requests:
                request = queue.call.message
                if request and request.meta("progressToken") == message.param("progressToken"):
                    return queue.put(message)
        # Nothing says which call a server's request or log line belongs to. Clients accept them on any stream.
        elif requests and (message.is_request or message.method == "notifications/message" or None not in self._open):
            requests[-1].put(message)
        elif listener := self._open.get(None):
            listener.put(message)
        else:
            self._add_to_backlog(message)
        return None

    def _add_to_backlog(self, message: Message) -> None:
        self._backlog.append(message)
        self._backlog_size += len(message.text)
        while self._backlog_size > self._settings.max_message_bytes or len(self._backlog) > _MAX_BACKLOG:
            self._backlog_size -= len(self._backlog.popleft().text)

    def _on_queue_closed(self, key: Id | None, queue: ResponseQueue) -> None:
        call = queue.call
        if not call.headers.get(SESSION_HEADER) and (call.rpc_response is None or call.rpc_response.is_error):
            self.stop("its session never began")


class SharedProcess(Channel):
    """A process shared by one key's sessionless requests. Their ids are replaced, so that they cannot collide."""

    def __init__(self, settings: McpServer, process: Process, owner: str) -> None:
        super().__init__(settings, process, owner)
        self._ids = itertools.count(1)
        self._has_served = False

    async def send(self, call: McpCall) -> ProviderResponse:
        assert call.message is not None
        ours = next(self._ids)
        request = call.message.with_value(("id",), ours).with_value(("params", "_meta", "progressToken"), ours)
        self._write(request.line)
        return await self._wait_for_response(self._expect(ours, call))

    def _route(self, message: Message) -> None:
        if message.is_request:
            self.process.write(jsonrpc.error(message.id, jsonrpc.METHOD_NOT_FOUND, "There is no session to ask."))
        elif message.is_response:
            self._has_served = self._has_served or not message.is_error
            if queue := self._open.get(message.id):
                theirs = queue.call.request_id
                queue.put(message.with_value(("id",), theirs).with_value(("result", "_meta", SUBSCRIPTION_ID), theirs))
        elif message.method == jsonrpc.PROGRESS:
            if (queue := self._open.get(as_id(message.param("progressToken")))) and queue.call.message:
                token = queue.call.message.meta("progressToken")
                queue.put(message.with_value(("params", "progressToken"), token))
        elif message.method == jsonrpc.CANCELLED:
            if (queue := self._open.get(as_id(message.param("requestId")))) and queue.call.is_listening:
                queue.end()
        elif (subscription := as_id(message.meta(SUBSCRIPTION_ID))) is not None:
            if queue := self._open.get(subscription):
                queue.put(message.with_value(("params", "_meta", SUBSCRIPTION_ID), queue.call.request_id))
        else:
            # A log line names no request, so it is forwarded only while just one is open.
            requests = [queue for queue in self._open.values() if not queue.call.is_listening]
            if len(requests) == 1:
                requests[0].put(message)

    def _on_queue_closed(self, key: Id | None, queue: ResponseQueue) -> None:
        rpc_response = queue.call.rpc_response
        if key is not None and not queue.has_response:
            self.process.write(jsonrpc.cancellation(key))  # here, hanging up is how a client cancels
        is_refused = (
            rpc_response is not None
            and rpc_response.is_error
            and rpc_response.error_code != jsonrpc.UNSUPPORTED_VERSION
        )
        if queue.call.is_handshake and is_refused and self.is_idle and not self._has_served:
            self.stop("it speaks only the older protocol")


class StdioServer:
    """An MCP server that the gateway runs as a command. It implements `call.Server`."""

    def __init__(self, settings: McpServer, env: Mapping[str, str], recorder: McpRecorder) -> None:
        self.settings = settings
        self.failure: str | None = None
        self._env = env
        self._recorder = recorder
        self._channels: dict[Channel, asyncio.Task[None]] = {}
        self._starting = asyncio.Lock()
        self._backoff = self._backoff_until = 0.0

    @property
    def process_count(self) -> int:
        return len(self._channels)

    async def send(self, call: McpCall) -> ProviderResponse:
        message = call.message
        if call.session:
            if (channel := self._find(call)) is None:
                raise no_such_session()
            return await channel.send(call)
        if message is None:
            return EmptyResponse(405, [(b"allow", b"POST")])
        if not message.is_request:
            return EmptyResponse(202)  # without a session, a notification cannot be matched to a request
        if call.method == "initialize":
            return await (await self._start(Session, call)).send(call)
        if message.meta(jsonrpc.PROTOCOL_VERSION) is None:
            problem = "Send the Mcp-Session-Id that `initialize` gave, or the protocol version in `params._meta`."
            raise HttpError(400, "mcp_session_missing", problem)
        check_headers(call.headers, message)
        return await (self._find(call) or await self._start(SharedProcess, call)).send(call)

    def abandon(self, call: McpCall) -> None:
        """Send a cancellation, since hanging up cancels nothing in a session. Send none if the client hung up."""
        assert call.error is not None and call.request_id is not None
        channel = None if call.method == "initialize" else self._find(call)
        if isinstance(channel, Session) and call.error.status != 499:
            channel.cancel(call.request_id)
        if channel and call.error.status == 504:
            channel.count_timeout()

    async def close(self, reason: str) -> None:
        for channel in self._channels:
            channel.stop(reason)
        await asyncio.gather(*self._channels.values())

    def _find(self, call: McpCall) -> Channel | None:
        for channel in self._channels:
            if (channel.owner, channel.session) == (call.owner, call.session) and channel.process.is_running:
                return channel
        return None

    async def _start(self, channel_type: type[Session | SharedProcess], call: McpCall) -> Channel:
        async with self._starting:
            if channel_type is SharedProcess and (started_meanwhile := self._find(call)):
                return started_meanwhile
            await self._wait_for_backoff()
            if len(self._channels) >= self.settings.max_processes:
                await self._make_room(call.owner)
            channel = channel_type(self.settings, Process(self.settings, self._env), call.owner)
            self._channels[channel] = asyncio.create_task(self._run(channel, call))
            return channel

    async def _wait_for_backoff(self) -> None:
        seconds = self._backoff_until - time.monotonic()
        if seconds > _MAX_WAIT_SECONDS:
            message = f"{self.failure} It is not started again for {math.ceil(seconds)} s."
            raise HttpError(503, "mcp_server_down", message, headers={"retry-after": str(math.ceil(seconds))})
        if seconds > 0:
            await asyncio.sleep(seconds)

    async def _make_room(self, owner: str) -> None:
        """Stop an idle process, but never another key's session."""
        spare = [
            channel
            for channel in self._channels
            if not channel.process.is_running
            or (channel.is_idle and (channel.session is None or channel.owner == owner))
        ]
        if not spare:
            name, limit = self.settings.name, self.settings.max_processes
            message = f"MCP server `{name}` is using all its max_processes, {limit}."
            raise HttpError(503, "mcp_server_busy", message, headers={"retry-after": "1"})
        channel = min(spare, key=lambda each: (each.process.is_running, each.session is not None, each.used_at))
        channel.stop("max_processes was reached")
        await channel.has_ended.wait()

    async def _run(self, channel: Channel, opener: McpCall) -> None:
        has_output = False

        def handle(message: Message) -> None:
            nonlocal has_output
            if message.is_response:
                self.failure, self._backoff, self._backoff_until = "", 0, 0
            if not has_output:
                has_output = True
                self._recorder.record_process_event(opener, "server_start", "A client needed it.", failed=False)

        problem = "was lost"
        try:
            problem = await channel.run(handle)
        finally:
            del self._channels[channel]
            if channel.stop_reason:
                problem = f"was stopped{'' if has_output else ' before it had answered'}: {channel.stop_reason}"
            reason, failed = server_failed(self.settings, "", problem).message, not (has_output and channel.stop_reason)
            if failed:
                self.failure = reason
            if not channel.stop_reason:
                self._backoff = min(2 * self._backoff or _MIN_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)
                self._backoff_until = time.monotonic() + self._backoff
            channel.end(problem)
            name = "server_stop" if has_output else "server_start"
            self._recorder.record_process_event(
                opener, name, reason, failed, channel.process.stderr_tail if failed else b""
            )


def check_headers(headers: dict[str, str], request: Message) -> None:
    """Check the headers against the body. The server never sees them, but a proxy in front may have relied on them."""
    name_param = get_method_spec(request.method).name_param
    in_body = {
        "mcp-protocol-version": request.meta(jsonrpc.PROTOCOL_VERSION),
        "mcp-method": request.method,
        "mcp-name": request.param(name_param) if name_param else None,
    }
    for name, value in in_body.items():
        if value is not None and name in headers and _decoded(headers[name]) != value:
            raise HttpError(400, "header_mismatch", f"The header `{name}` does not match the body.")


def _decoded(value: str) -> str:
    if value.startswith("=?base64?") and value.endswith("?="):
        with suppress(ValueError):  # then it matches nothing
            return base64.b64decode(value[9:-2], validate=True).decode()
    return value
