"""The older generation. What a server knows of its client lives in the connection, so a session has its own process."""

import secrets
from collections import deque

from counterfoil.config.types import McpServer
from counterfoil.errors import HttpError
from counterfoil.gateway.ports import Reply
from counterfoil.tools.mcp.operation import SESSION_HEADER, Operation
from counterfoil.tools.mcp.stdio.channel import Channel
from counterfoil.tools.mcp.stdio.process import Process
from counterfoil.tools.mcp.stdio.replies import Empty, Outbox
from counterfoil.wire import jsonrpc
from counterfoil.wire.jsonrpc import Id, Message

_MAX_UNHEARD = 256


class Session(Channel):
    def __init__(self, settings: McpServer, process: Process, owner: str) -> None:
        super().__init__(settings, process, owner)
        self.session = secrets.token_hex(16)
        self._unheard: deque[Message] = deque()  # what the server said while the client had no stream open
        self._unheard_size = 0

    async def send(self, operation: Operation) -> Reply:
        if operation.visit.method == "DELETE":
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

    def _stand_by(self, operation: Operation) -> Outbox:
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

    def _closed(self, key: Id | None, outbox: Outbox) -> None:
        operation = outbox.operation
        if not operation.headers.get(SESSION_HEADER) and (operation.answer is None or operation.answer.is_error):
            self.stop("its session never began")
