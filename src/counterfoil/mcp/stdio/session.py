"""The two kinds of channel: one for MCP versions with sessions, and one for versions whose requests stand alone."""

import itertools
import secrets
from collections import deque

from counterfoil.config.types import McpServer
from counterfoil.core.errors import HttpError
from counterfoil.mcp.call import SESSION_HEADER, McpCall
from counterfoil.mcp.stdio.channel import Channel, EmptyResponse, ResponseQueue
from counterfoil.mcp.stdio.process import Process
from counterfoil.upstream.base import ProviderResponse
from counterfoil.wire import jsonrpc
from counterfoil.wire.jsonrpc import SUBSCRIPTION_ID, Id, Message, as_id

_MAX_BACKLOG = 256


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
