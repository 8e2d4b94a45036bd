"""The newer generation, where each request stands alone. A key's clients share a process, under ids of our own."""

import itertools

from counterfoil.config.types import McpServer
from counterfoil.gateway.ports import Reply
from counterfoil.tools.mcp.operation import Operation
from counterfoil.tools.mcp.stdio.channel import Channel
from counterfoil.tools.mcp.stdio.process import Process
from counterfoil.tools.mcp.stdio.replies import Outbox
from counterfoil.wire import jsonrpc
from counterfoil.wire.jsonrpc import SUBSCRIPTION_ID, Id, Message, as_id


class Shared(Channel):
    def __init__(self, settings: McpServer, process: Process, owner: str) -> None:
        super().__init__(settings, process, owner)
        self._ids = itertools.count(1)
        self._has_served = False

    async def send(self, operation: Operation) -> Reply:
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

    def _closed(self, key: Id | None, outbox: Outbox) -> None:
        answer = outbox.operation.answer
        if key is not None and not outbox.is_answered:
            self.process.write(jsonrpc.cancellation(key))  # here, hanging up is how a client cancels
        is_refused = answer is not None and answer.is_error and answer.error_code != jsonrpc.UNSUPPORTED_VERSION
        if outbox.operation.is_handshake and is_refused and self.is_idle and not self._has_served:
            self.stop("it speaks only the older protocol")
