"""The older generation. What a server knows of its client lives in the connection, so a session has its own process.

The newer generation, where each request stands alone. A key's clients share a process, under ids of our own.
"""

import itertools
import secrets
from collections import deque

from counterfoil.config.types import McpServer
from counterfoil.core.errors import HttpError
from counterfoil.mcp.call import SESSION_HEADER, McpCall
from counterfoil.mcp.stdio.channel import Channel
from counterfoil.mcp.stdio.process import Process
from counterfoil.mcp.stdio.responses import Empty, ResponseQueue
from counterfoil.upstream.base import ProviderResponse
from counterfoil.wire import jsonrpc
from counterfoil.wire.jsonrpc import SUBSCRIPTION_ID, Id, Message, as_id

_MAX_UNHEARD = 256


class Session(Channel):
    def __init__(self, settings: McpServer, process: Process, owner: str) -> None:
        super().__init__(settings, process, owner)
        self.session = secrets.token_hex(16)
        self._unheard: deque[Message] = deque()  # what the server said while the client had no stream open
        self._unheard_size = 0

    async def send(self, operation: McpCall) -> ProviderResponse:
        if operation.info.method == "DELETE":
            self.stop("the client ended its session")
            return Empty(200)
        if operation.message is None:
            return await self._reply_from(self._stand_by(operation))
        if operation.request_id is not None and operation.request_id in self._open:
            raise HttpError(400, "invalid_message", "A request with this id is still open in this session.")
        self._write(operation.message.line)
        if operation.request_id is None:
            return Empty(202)
        return await self._reply_from(self._expect(operation.request_id, operation))

    def cancel(self, request_id: Id) -> None:
        self.process.write(jsonrpc.cancellation(request_id))

    def _stand_by(self, operation: McpCall) -> ResponseQueue:
        if older := self._open.get(None):
            older.end()  # its client has come back, perhaps before we saw it leave
        outbox = self._expect(None, operation)
        while self._unheard:
            outbox.put(self._unheard.popleft())
        self._unheard_size = 0
        return outbox

    def _route(self, message: Message) -> None:
        requests = [outbox for key, outbox in self._open.items() if key is not None and not outbox.is_answered]
        if message.is_response:
            if message.id is not None and (outbox := self._open.get(message.id)):
                outbox.put(message)
        elif message.method == jsonrpc.PROGRESS:
            for outbox in requests:
                request = outbox.operation.message
                if request and request.meta("progressToken") == message.param("progressToken"):
                    return outbox.put(message)
        # Nothing says which request a question or a log line belongs to. A client takes them from any stream.
        elif requests and (message.is_request or message.method == "notifications/message" or None not in self._open):
            requests[-1].put(message)
        elif standing := self._open.get(None):
            standing.put(message)
        else:
            self._keep(message)
        return None

    def _keep(self, message: Message) -> None:
        self._unheard.append(message)
        self._unheard_size += len(message.text)
        while self._unheard_size > self._settings.max_message_bytes or len(self._unheard) > _MAX_UNHEARD:
            self._unheard_size -= len(self._unheard.popleft().text)

    def _closed(self, key: Id | None, outbox: ResponseQueue) -> None:
        operation = outbox.operation
        if not operation.headers.get(SESSION_HEADER) and (operation.answer is None or operation.answer.is_error):
            self.stop("its session never began")


class SharedProcess(Channel):
    def __init__(self, settings: McpServer, process: Process, owner: str) -> None:
        super().__init__(settings, process, owner)
        self._ids = itertools.count(1)
        self._has_served = False

    async def send(self, operation: McpCall) -> ProviderResponse:
        assert operation.message is not None
        ours = next(self._ids)
        request = operation.message.with_value(("id",), ours).with_value(("params", "_meta", "progressToken"), ours)
        self._write(request.line)
        return await self._reply_from(self._expect(ours, operation))

    def _route(self, message: Message) -> None:
        if message.is_request:
            self.process.write(jsonrpc.error(message.id, jsonrpc.METHOD_NOT_FOUND, "There is no session to ask."))
        elif message.is_response:
            self._has_served = self._has_served or not message.is_error
            if outbox := self._open.get(message.id):
                theirs = outbox.operation.request_id
                outbox.put(message.with_value(("id",), theirs).with_value(("result", "_meta", SUBSCRIPTION_ID), theirs))
        elif message.method == jsonrpc.PROGRESS:
            if (outbox := self._open.get(as_id(message.param("progressToken")))) and outbox.operation.message:
                token = outbox.operation.message.meta("progressToken")
                outbox.put(message.with_value(("params", "progressToken"), token))
        elif message.method == jsonrpc.CANCELLED:
            if (outbox := self._open.get(as_id(message.param("requestId")))) and outbox.operation.is_standing:
                outbox.end()
        elif (subscription := as_id(message.meta(SUBSCRIPTION_ID))) is not None:
            if outbox := self._open.get(subscription):
                outbox.put(message.with_value(("params", "_meta", SUBSCRIPTION_ID), outbox.operation.request_id))
        else:
            # A log line names no request, so it is passed on only while it can be for one alone.
            requests = [outbox for outbox in self._open.values() if not outbox.operation.is_standing]
            if len(requests) == 1:
                requests[0].put(message)

    def _closed(self, key: Id | None, outbox: ResponseQueue) -> None:
        answer = outbox.operation.answer
        if key is not None and not outbox.is_answered:
            self.process.write(jsonrpc.cancellation(key))  # here, hanging up is how a client cancels
        is_refused = answer is not None and answer.is_error and answer.error_code != jsonrpc.UNSUPPORTED_VERSION
        if outbox.operation.is_handshake and is_refused and self.is_idle and not self._has_served:
            self.stop("it speaks only the older protocol")
