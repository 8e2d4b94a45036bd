"""Runs blocking HTTP requests on behalf of coroutines, retrying them and resuming streams across a server's restart."""

import asyncio
import http.client
import json
import random
import socket
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, BinaryIO, TypeVar

from counterfoil_sdk.connections import Endpoint
from counterfoil_sdk.errors import BackendError, CounterfoilError

Result = TypeVar("Result")

CONNECT_TIMEOUT = 10.0
_CHUNK_BYTES = 1 << 18
_MAX_ERROR_BYTES = 1 << 20
_MAX_JSON_BYTES = 1 << 28  # the status of 5,000 trials, each with its error, is far below this
_FIRST_PAUSE, _MAX_PAUSE = 0.1, 5.0
_MAX_EVENT = 1 << 20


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


class Transport:
    """Sends a SandboxClient's requests, retrying for up to `patience` seconds while the server is unavailable."""

    def __init__(self, endpoint: Endpoint, timeout: float, patience: float) -> None:
        self._endpoint, self._timeout, self._patience = endpoint, timeout, patience
        self._open: set[Exchange] = set()
        self._is_closed = False

    def close(self) -> None:
        self._is_closed = True
        for exchange in self._open:
            exchange.close()

    @asynccontextmanager
    async def exchange(self, request: Request) -> AsyncIterator[Exchange]:
        if self._is_closed:
            raise CounterfoilError("the client is closed")
        exchange = Exchange(self._endpoint, self._timeout)
        self._open.add(exchange)
        try:
            await exchange.send(request)
            yield exchange
        finally:
            self._open.remove(exchange)
            exchange.close()

    async def with_retry(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        retries = RetryWindow(self._patience)
        while True:
            try:
                return await attempt()
            except BackendError as error:
                await retries.wait_or_raise(error)

    async def once(self, request: Request) -> dict[str, Any]:
        async with self.exchange(request) as response:
            return await response.json()

    async def get(self, path: str) -> dict[str, Any]:
        return await self.with_retry(lambda: self.once(Request("GET", path)))

    async def post(self, path: str, body: object, headers: dict[str, str]) -> dict[str, Any]:
        """Post a request that is safe to repeat. A Decimal is sent as text, which keeps its digits."""
        content = json.dumps(body, default=_encode_decimal, allow_nan=False).encode()
        request = Request("POST", path, {"Content-Type": "application/json", **headers}, content)
        return await self.with_retry(lambda: self.once(request))

    async def events(self, path: str, after: int | None) -> AsyncGenerator[dict[str, Any], None]:
        last, retries = -1 if after is None else after, RetryWindow(self._patience)
        # Asking from one before shows whether the caller's last event was `done`, after which nothing comes.
        resume = None if after is None else max(after - 1, 0)
        while True:
            headers = {} if resume is None else {"Last-Event-ID": str(resume)}
            try:
                async with self.exchange(Request("GET", path, headers)) as response:
                    if response.content_type != "text/event-stream":
                        raise CounterfoilError("the response is not an event stream: check the base URL")
                    async for event in _parse_events(response.chunks()):
                        retries.renew(has_progressed=event["id"] > last)
                        if event["id"] > last:
                            last = resume = event["id"]
                            yield event
                        if event["event"] == "done":
                            return
                raise BackendError("the event stream ended before the job did")
            except BackendError as error:
                await retries.wait_or_raise(error)


def _encode_decimal(value: object) -> str:
    if not isinstance(value, Decimal):
        raise TypeError(f"{type(value).__name__} cannot be sent as JSON")
    return str(value)


class RetryWindow:
    """Exponential backoff that gives up `seconds` after the first of a series of failures."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline: float | None = None
        self._pause = _FIRST_PAUSE

    def renew(self, *, has_progressed: bool) -> None:
        """Restart the window. The pauses keep growing if the server only accepts the connection and drops it."""
        self._deadline = None
        if has_progressed:
            self._pause = _FIRST_PAUSE

    async def wait_or_raise(self, error: BackendError) -> None:
        """Sleep until the next attempt is due, or raise `error` if there will be none."""
        self._deadline = self._deadline or time.monotonic() + self._seconds
        remaining = self._deadline - time.monotonic()
        if remaining <= error.retry_after or not _is_retryable(error):
            raise error
        # Add jitter, so that a restarted server's watchers do not all come back at once.
        await asyncio.sleep(min(max(self._pause * random.uniform(0.5, 1), error.retry_after), remaining))
        self._pause = min(2 * self._pause, _MAX_PAUSE)


def _is_retryable(error: BackendError) -> bool:
    return error.status in (None, 502, 503, 504) and error.code != "harbor_not_installed"


async def _parse_events(chunks: AsyncIterator[bytes]) -> AsyncIterator[dict[str, Any]]:
    """Yield each server-sent event's data, with its `id` and `event`. An incomplete last event is dropped."""
    unfinished = b""
    fields: dict[bytes, bytes] = {}
    async for chunk in chunks:
        *lines, unfinished = (unfinished + chunk).split(b"\n")
        if len(unfinished) > _MAX_EVENT:
            raise CounterfoilError(f"an event is over {_MAX_EVENT >> 20} MiB")
        for line in lines:
            name, colon, value = line.partition(b":")
            if name in (b"id", b"event", b"data"):
                fields[name] = value.strip()
            elif not (colon or name.strip()):
                if b"data" in fields:
                    yield _event(fields)
                fields = {}


def _event(fields: dict[bytes, bytes]) -> dict[str, Any]:
    try:
        return {"id": int(fields.get(b"id", 0)), "event": fields[b"event"].decode(), **json.loads(fields[b"data"])}
    except (KeyError, TypeError, ValueError, RecursionError):
        raise CounterfoilError("the server sent an event that cannot be read") from None
