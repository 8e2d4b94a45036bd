"""The caller's end of the connection, over ASGI."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

from counterfoil.core.errors import HttpError
from counterfoil.gateway.visit import RawHeaders, RequestInfo
from counterfoil.wire.registry import get_registry

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]

JSON = (b"content-type", b"application/json")


def hung_up() -> HttpError:
    return HttpError(499, "client_closed_request", "The client hung up before the reply was complete.")


def headers_of(error: HttpError) -> RawHeaders:
    return [JSON, *((name.encode(), value.encode()) for name, value in error.headers.items())]


class ClientConnection:
    __slots__ = ("_receive", "_send", "has_head", "info", "is_writing")

    def __init__(self, info: RequestInfo, receive: Receive, send: Send) -> None:
        self.info = info
        self._receive = receive
        self._send = send
        self.has_head = False
        self.is_writing = False

    async def read_body(self, limit: int) -> bytes | None:
        """None if the body is over `limit`. No more than that is ever held."""
        if int(self.info.headers.get("content-length", 0)) > limit:
            return None
        pieces, size = [], 0
        while True:
            message = await self._receive()
            if message["type"] == "http.disconnect":
                raise hung_up()
            pieces.append(message["body"])
            size += len(message["body"])
            if size > limit:
                return None
            if not message["more_body"]:
                return b"".join(pieces)

    async def wait_for_hang_up(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    async def send_head(self, status: int, headers: RawHeaders) -> None:
        self.has_head = True
        headers = [*headers, *self.info.reply_headers, *self.info.budget_headers]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    async def write(self, piece: bytes, *, more: bool = True) -> None:
        """Waits while the client is behind, so that the provider is read no faster than the client reads."""
        self.is_writing = True
        await self._send({"type": "http.response.body", "body": piece, "more_body": more})
        self.is_writing = False

    async def reply(self, status: int, headers: RawHeaders, body: bytes) -> None:
        await self.send_head(status, [*headers, (b"content-length", b"%d" % len(body))])
        await self.write(body, more=False)

    async def refuse(self, error: HttpError) -> None:
        """Once a stream has begun, it can only be left unfinished, which closes the connection."""
        if not self.has_head:
            protocol = get_registry().client_protocol(self.info.path, self.info.headers)
            body = protocol.error_body(error, self.info.request_id)
            await self.reply(error.status, headers_of(error), body)
