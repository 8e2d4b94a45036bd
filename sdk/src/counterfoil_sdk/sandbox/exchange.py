"""Runs one blocking HTTP request on behalf of a coroutine."""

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
_CHUNK_BYTES = 1 << 18
_MAX_ERROR_BYTES = 1 << 20
_MAX_JSON_BYTES = 1 << 28  # the status of 5,000 trials, each with its error, is far below this


@dataclass(frozen=True)
class Request:
    """An HTTP request, with a path relative to the server's base URL."""

    method: str
    path: str
    headers: Mapping[str, str] = field(default_factory=dict)
    body: bytes | BinaryIO | None = None


class Exchange:
    """One request and its response. It has its own thread, as an event stream would hold a shared one for hours."""

    _response: http.client.HTTPResponse

    def __init__(self, endpoint: Endpoint, timeout: float) -> None:
        self._endpoint, self._timeout = endpoint, timeout
        self._thread = ThreadPoolExecutor(1, "counterfoil-sandbox")
        self._socket: socket.socket | None = None
        self._closers: list[Callable[[], None]] = []
        self._is_closed = False

    async def send(self, request: Request) -> None:
        """Send the request, and raise BackendError unless the status is 2xx."""
        connection = await self._run(self._connect)
        self._response = await self._run(lambda: self._request(connection, request))
        if self._response.status // 100 != 2:
            body = await self._run(lambda: self._response.read(_MAX_ERROR_BYTES))
            raise self._endpoint.http_error(self._response, body)

    @property
    def content_type(self) -> str:
        return self._response.headers.get_content_type()

    async def json(self) -> dict[str, Any]:
        content = bytearray()
        async for chunk in self.chunks():
            content += chunk
            if len(content) > _MAX_JSON_BYTES:
                raise CounterfoilError(f"the response is over {_MAX_JSON_BYTES >> 20} MiB")
        return self._endpoint.parse(self._response, bytes(content))

    async def chunks(self) -> AsyncIterator[bytes]:
        """Yield the body as it arrives, and raise BackendError if it is cut short."""
        while chunk := await self._run(lambda: self._response.read1(_CHUNK_BYTES)):
            yield chunk
        if self._response.length:
            raise self._endpoint.connection_error(EOFError("the response was cut short"))

    def close(self) -> None:
        """Close the connection at once, which also wakes the thread."""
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
            raise self._endpoint.connection_error(error) from None

    def _connect(self) -> http.client.HTTPConnection:
        connection = self._endpoint.new_connection(min(CONNECT_TIMEOUT, self._timeout))
        self._closers.append(connection.close)
        connection.connect()
        connection.sock.settimeout(self._timeout)
        self._socket = connection.sock
        return connection

    def _request(self, connection: http.client.HTTPConnection, request: Request) -> http.client.HTTPResponse:
        headers = {name: value.encode() for name, value in {**self._endpoint.headers(), **request.headers}.items()}
        with suppress(BrokenPipeError, ConnectionResetError):  # a server that refuses an upload midway has said why
            connection.request(request.method, self._endpoint.url.path + request.path, request.body, headers)
        response = connection.getresponse()
        self._closers.append(response.close)
        return response

    def _release(self) -> None:
        for close in self._closers:
            close()
