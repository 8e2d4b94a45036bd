"""Relays bytes between a sandbox and the gateway or the proxy, unbuffered. Docker trials run it in a container."""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable

from .control import GATEWAY_PORT, PROXY_PORT

Stream = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Connect = Callable[[asyncio.StreamReader, asyncio.StreamWriter], Awaitable[Stream]]  # is given the client's stream

# Further connections wait in the listener's queue, where they cost this process no descriptors.
MAX_CONNECTIONS = 64


async def relay(listener: socket.socket, connect: Connect) -> None:
    """Forward connections until cancelled, which also ends the calls in progress."""
    slots = asyncio.Semaphore(MAX_CONNECTIONS)
    with listener:
        listener.setblocking(False)
        async with asyncio.TaskGroup() as calls:
            while await slots.acquire():
                client, _ = await asyncio.get_running_loop().sock_accept(listener)
                calls.create_task(_forward(client, connect)).add_done_callback(lambda _: slots.release())


async def _forward(client: socket.socket, connect: Connect) -> None:
    # Either end may hang up at any time. The other learns of it when its own connection closes.
    with contextlib.ExitStack() as ends, contextlib.suppress(OSError):
        ends.enter_context(client)
        requests, to_client = await asyncio.open_connection(sock=client)
        ends.callback(to_client.transport.abort)
        responses, to_server = await connect(requests, to_client)
        ends.callback(to_server.transport.abort)
        ends.callback(asyncio.create_task(_copy(requests, to_server)).cancel)
        await _copy(responses, to_client)
        to_client.close()
        await to_client.wait_closed()


async def _copy(source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
    with contextlib.suppress(OSError):
        while chunk := await source.read(1 << 16):
            sink.write(chunk)
            await sink.drain()
    with contextlib.suppress(OSError):
        sink.write_eof() if sink.can_write_eof() else sink.close()  # TLS has no half-close


async def _relay_to_sockets() -> None:
    """Forward each of the two ports to the Unix socket that is named after it."""

    async def forward(port: int) -> None:
        await relay(socket.create_server(("", port)), lambda *_: asyncio.open_unix_connection(f"{port}.sock"))

    await asyncio.gather(forward(GATEWAY_PORT), forward(PROXY_PORT))


if __name__ == "__main__":
    asyncio.run(_relay_to_sockets())
