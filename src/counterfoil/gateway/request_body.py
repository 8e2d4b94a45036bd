"""Reads request bodies within limits: on their size, their speed, their JSON values and their sum."""

import asyncio
import gc
import gzip
import io
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

import zstandard

from counterfoil.core.errors import HttpError, Rejection
from counterfoil.wire.jsontext import MAX_VALUES, count_values

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]

SMALL_BODY = 64 << 10  # up to this size a body is not counted: a connection's buffer holds as much
DEFAULT_IN_FLIGHT_MB = 192
_MAX_ANONYMOUS = 256  # requests at once that have a body and no key
_MAX_WAITING = 256
_LARGE_BODY = 1 << 20
_COLLECT_AFTER = 32 << 20  # bytes of large bodies
_GROWTH = 4  # of the room for a body whose size is not known in advance
_BYTES_PER_VALUE = 100  # once it is decoded
_MIN_BYTES_PER_SECOND = 8 << 10


@dataclass(eq=False)
class _Pool:
    size: int
    used: int = 0
    blocked: int = 0  # the part of `used` whose requests are waiting for more

    def fits(self, size: int, own: int) -> bool:
        """Tell whether a request that has `own` bytes may have `size`. It may if nobody else would ever free any."""
        return self.used - own + size <= self.size or self.used == (own + self.blocked if own else 0)


class BodyReader:
    """Reads the request bodies of one server, and bounds the memory that they take together.

    Half of the memory is for bodies over 1 MiB and half for smaller ones, so large ones never keep ordinary calls out.
    """

    def __init__(
        self,
        in_flight_mb: int = DEFAULT_IN_FLIGHT_MB,
        max_body_mb: int = 64,
        wait_seconds: float = 10,
        stall_seconds: float = 30,
    ) -> None:
        self.max_body = max_body_mb << 20  # of a model call, after decompression
        self._wait_seconds = wait_seconds
        self._stall_seconds = stall_seconds
        self._ordinary, self._large = _Pool(in_flight_mb << 19), _Pool(in_flight_mb << 19)
        self._anonymous = _Pool(_MAX_ANONYMOUS * SMALL_BODY)
        self._waiting = self._uncollected = 0
        self._held: dict[asyncio.Task[Any], tuple[_Pool, int]] = {}  # each request is one task
        self._freed = asyncio.Event()

    async def chunks(self, receive: Receive, first: Message | None = None) -> AsyncIterator[bytes]:
        """Yield a body as it arrives. Raise `HttpError` if the client hangs up, stalls or only trickles."""
        deadline = time.monotonic() + self._stall_seconds
        message = first or await receive()
        while message["type"] != "http.disconnect":
            yield message["body"]
            if not message["more_body"]:
                return
            now = time.monotonic()
            deadline = min(deadline + len(message["body"]) / _MIN_BYTES_PER_SECOND, now + self._stall_seconds)
            if now > deadline:
                text = f"The request body stalled for {self._stall_seconds:g} s, or came at under 8 KiB a second."
                raise HttpError(408, "request_timeout", text, headers={"connection": "close"})
            message = await receive()
        raise hung_up()

    async def read(self, headers: Mapping[str, str], receive: Receive, limit: int) -> bytes | None:
        """Return the body as it was sent, or None if it is over `limit` bytes. No more than that is ever held."""
        if (declared := int(headers.get("content-length", 0))) > limit:
            return None
        if declared > SMALL_BODY:
            await self._hold(declared)
        first = await receive()
        if first["type"] == "http.request" and not first["more_body"] and len(first["body"]) == declared:
            return bytes(first["body"])  # most bodies arrive at once
        chunks, size, room = [], 0, max(declared, SMALL_BODY)
        async for chunk in self.chunks(receive, first):
            if (size := size + len(chunk)) > limit:
                return None
            if size > room:
                await self._hold(room := min(max(size, room * _GROWTH), limit))
            chunks.append(chunk)
        if room > max(declared, SMALL_BODY):
            await self._hold(size)
        return b"".join(chunks)

    async def read_anonymous(self, headers: Mapping[str, str], receive: Receive) -> bytes | None:
        """Read a small body from a caller with no key. These have room of their own, so they never keep a call out."""
        if "content-length" in headers or "transfer-encoding" in headers:
            await self._hold(SMALL_BODY, self._anonymous)
        return await self.read(headers, receive, SMALL_BODY)

    async def inflate(self, body: bytes, encoding: str) -> bytes | None:
        """Return the body decompressed, or None if that is over `max_body`. Raise `HttpError` if it is damaged."""
        room = _LARGE_BODY - len(body) if len(body) < _LARGE_BODY // _GROWTH else _GROWTH * len(body)
        while True:
            await self._hold(len(body) + (room := min(room, self.max_body)))
            inflated = await asyncio.to_thread(_decompress, body, encoding, room)
            if inflated is not None:
                await self._hold(len(inflated))
            if inflated is not None or room == self.max_body:
                return inflated
            await self._hold(len(body))  # while it waits for more
            room *= _GROWTH

    async def check_json(self, body: bytes) -> None:
        """Raise `HttpError` if a body has too many JSON values. Decoded, `{}` takes thirty times its size."""
        if len(body) <= MAX_VALUES:
            return
        values = await asyncio.to_thread(count_values, body) if len(body) > _LARGE_BODY else count_values(body)
        if values > MAX_VALUES:
            message = f"The request body is over the limit of {MAX_VALUES:,} JSON values."
            raise HttpError(413, "request_too_large", message)
        await self._hold(max(len(body), values * _BYTES_PER_VALUE))

    async def _hold(self, size: int, pool: _Pool | None = None) -> None:
        """Count `size` bytes for the current request, in place of its earlier count, until it ends."""
        task = asyncio.current_task()
        assert task is not None
        pool = pool or (self._large if size > _LARGE_BODY else self._ordinary)
        held_in, held = self._held.get(task, (None, 0))
        own = held if held_in is pool else 0
        if size > held and not pool.fits(size, own):
            await self._wait_for_room(pool, size, own)
        if held_in is None:
            task.add_done_callback(self._end_request)
        else:
            self._release(task)
        self._held[task] = pool, size
        pool.used += size

    async def _wait_for_room(self, pool: _Pool, size: int, own: int) -> None:
        self._waiting += 1
        may_wait = self._waiting <= _MAX_WAITING and pool is not self._anonymous
        try:
            async with asyncio.timeout(self._wait_seconds if may_wait else 0):
                while not pool.fits(size, own):
                    pool.blocked += own
                    try:
                        await self._freed.wait()
                    finally:
                        pool.blocked -= own
        except TimeoutError:
            message = f"The server has no room for this body beside those of its open calls ({pool.size >> 20} MiB)."
            raise Rejection(503, "server_busy", f"{message} Try again shortly.", headers={"retry-after": "1"}) from None
        finally:
            self._waiting -= 1

    def _end_request(self, task: asyncio.Task[Any]) -> None:
        pool, size = self._held[task]
        # An exception can leave a body in a reference cycle, and Python's collector counts objects, not bytes.
        self._uncollected += size if pool is self._large else 0
        if self._uncollected > _COLLECT_AFTER:
            self._uncollected = 0
            gc.collect()
        self._release(task)

    def _release(self, task: asyncio.Task[Any]) -> None:
        pool, size = self._held.pop(task)
        pool.used -= size
        self._freed.set()  # this wakes those who wait now, even though it is cleared
        self._freed.clear()


def hung_up() -> HttpError:
    return HttpError(499, "client_closed_request", "The client hung up before the response was complete.")


def _decompress(body: bytes, encoding: str, limit: int) -> bytes | None:
    """Return the decompressed bytes, or None if there are more than `limit`."""
    try:
        match encoding:
            case "gzip" | "x-gzip":
                inflated = gzip.GzipFile(fileobj=io.BytesIO(body)).read(limit + 1)
            case "deflate":
                inflated = zlib.decompressobj().decompress(body, limit + 1)
            case "zstd":
                inflated = zstandard.ZstdDecompressor().stream_reader(body, read_across_frames=True).read(limit + 1)
            case _:
                raise HttpError(415, "unsupported_encoding", "`content-encoding` must be gzip, deflate or zstd.")
    except (OSError, EOFError, zlib.error, zstandard.ZstdError):
        raise HttpError(400, "invalid_encoding", f"The request body is not valid {encoding} data.") from None
    return inflated if len(inflated) <= limit else None
