"""One request and its reply, for a coroutine."""

import asyncio
import http.client
import socket
from collections.abc import AsyncIterator, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, BinaryIO, TypeVar

from counterfoil_sdk.connections import Endpoint
from counterfoil_sdk.errors import CounterfoilError

Result = TypeVar("Result")

CONNECT_TIMEOUT = 10.0
_PIECE = 1 << 18
_MAX_REFUSAL = 1 << 20
_MAX_ANSWER = 1 << 28  # the status of 5,000 trials, each with its error, is far below this


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | BinaryIO | None = None


class Exchange:
    """It has a thread of its own, since an event stream would hold one of the loop's few for hours."""

    _reply: http.client.HTTPResponse

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._endpoint, self._timeout = endpoint, timeout
        self._thread = ThreadPoolExecutor(1, "counterfoil-sandbox")
        self._socket: socket.socket | None = None
        self._closers: list[Callable[[], None]] = []
        self._is_closed = False

    async def send(self, request: Request) -> None:
        """Raises BackendError unless the reply is a 2xx."""
        connection = await self._run(self._connect)
        self._reply = await self._run(lambda: self._ask(connection, request))
        if self._reply.status // 100 != 2:
            raise self._endpoint.refusal(self._reply, await self._run(lambda: self._reply.read(_MAX_REFUSAL)))

    @property
    def content_type(self) -> str:
        return self._reply.headers.get_content_type()

    async def json(self) -> dict[str, Any]:
        content = bytearray()
        async for piece in self.pieces():
            content += piece
            if len(content) > _MAX_ANSWER:
                raise CounterfoilError(f"the reply is over {_MAX_ANSWER >> 20} MiB")
        return self._endpoint.answer(self._reply, bytes(content))

    async def pieces(self) -> AsyncIterator[bytes]:
        """As they arrive. A reply that is cut short raises."""
        while piece := await self._run(lambda: self._reply.read1(_PIECE)):
            yield piece
        if self._reply.length:
            raise self._endpoint.silence(EOFError("the reply was cut short"))

    def close(self) -> None:
        """Hangs up at once, which also wakes the thread."""
        if self._is_closed:
            return
        self._is_closed = True
        if self._socket:
            with suppress(OSError):  # the server hung up first
                # Not SSLSocket's own, after which a thread that is still sending would send in the clear.
                socket.socket.shutdown(self._socket, socket.SHUT_RDWR)
        with suppress(RuntimeError):  # the interpreter is exiting, and closes everything
            self._thread.submit(self._release)
        self._thread.shutdown(wait=False)

    async def _run(self, step: Callable[[], Result]) -> Result:
        if self._is_closed:
            raise CounterfoilError("the client is closed")
        try:
            return await asyncio.wrap_future(self._thread.submit(step))
        except (OSError, ValueError, http.client.HTTPException) as error:
            raise self._endpoint.silence(error) from None

    def _connect(self) -> http.client.HTTPConnection:
        connection = self._endpoint.new_connection(min(CONNECT_TIMEOUT, self._timeout))
        self._closers.append(connection.close)
        connection.connect()
        connection.sock.settimeout(self._timeout)
        self._socket = connection.sock
        return connection

    def _ask(self, connection: http.client.HTTPConnection, request: Request) -> http.client.HTTPResponse:
        headers = {name: value.encode() for name, value in {**self._endpoint.headers(), **request.headers}.items()}
        with suppress(BrokenPipeError, ConnectionResetError):  # a server that refuses an upload midway has said why
            connection.request(request.method, self._endpoint.url.path + request.path, request.body, headers)
        reply = connection.getresponse()
        self._closers.append(reply.close)
        return reply

    def _release(self) -> None:
        for close in self._closers:
            close()
