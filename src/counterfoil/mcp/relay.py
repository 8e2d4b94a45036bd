"""Relays a server's response to the client, with the session ids and resumed streams that this involves."""

import asyncio
import hmac
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from counterfoil.config.types import McpServer
from counterfoil.core.errors import HttpError
from counterfoil.gateway.client import ClientConnection
from counterfoil.gateway.headers import to_client
from counterfoil.gateway.request_info import RawHeaders, decode_headers
from counterfoil.mcp.call import (
    SESSION_HEADER,
    McpCall,
    cancelled,
    no_such_session,
    server_failed,
    timed_out,
    too_large,
)
from counterfoil.mcp.recorder import McpRecorder
from counterfoil.upstream.base import ProviderResponse
from counterfoil.wire import jsonrpc, sse
from counterfoil.wire.jsonrpc import Id, Message
from counterfoil.wire.jsontext import BadJson

_Key = tuple[str, str | None, Id | None]


class SessionIds:
    """Ties a session to the key that opened it by signing its id, which works on every node and takes no memory."""

    def __init__(self, keyed_hash: Callable[[str], str]) -> None:
        self._keyed_hash = keyed_hash

    def for_client(self, call: McpCall, server: McpServer, session: str) -> str:
        signature = self._keyed_hash("\n".join(("MCP session", server.name, server.url or "", call.owner, session)))
        return f"{session}.{signature}"

    def for_server(self, call: McpCall, server: McpServer) -> str | None:
        if not (given := call.headers.get(SESSION_HEADER)):
            return None
        session = given.rpartition(".")[0]
        if not hmac.compare_digest(given.encode(), self.for_client(call, server, session).encode()):
            raise no_such_session()
        return session


class Resumptions:
    """Keeps a call's record open after its stream ends early, until a resumed stream has the response or time is up."""

    def __init__(self, recorder: McpRecorder) -> None:
        self._recorder = recorder
        self._waiting: dict[_Key, tuple[McpCall, asyncio.Event, asyncio.Task[None]]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def expect(self, call: McpCall, server: McpServer) -> None:
        key, is_over = (call.server_name, call.session, call.request_id), asyncio.Event()
        self._end(key, cancelled())  # its id has been used again
        task = asyncio.create_task(self._wait(key, call, server, is_over))
        self._waiting[key] = call, is_over, task
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def complete(self, stream: McpCall, rpc_response: Message) -> None:
        if waiting := self._waiting.pop((stream.server_name, stream.session, rpc_response.id), None):
            call, is_over, task = waiting
            call.rpc_response = rpc_response
            is_over.set()
            await task

    def cancel(self, cancellation: McpCall, request_id: Id | None) -> None:
        self._end((cancellation.server_name, cancellation.session, request_id), cancelled())

    async def close(self, error: HttpError) -> None:
        for key in list(self._waiting):
            self._end(key, error)
        await asyncio.gather(*self._tasks)

    def _end(self, key: _Key, error: HttpError) -> None:
        if waiting := self._waiting.pop(key, None):
            waiting[0].error = error
            waiting[1].set()

    async def _wait(self, key: _Key, call: McpCall, server: McpServer, is_over: asyncio.Event) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(call.started + server.timeout_seconds - time.monotonic()):
                await is_over.wait()
        if not is_over.is_set():
            self._end(key, timed_out(server))
        await self._recorder.end(call, call.error)


@dataclass(eq=False)
class Relay:
    """Forwards a server's response. The record is written before the client gets the JSON-RPC response."""

    _recorder: McpRecorder
    _sessions: SessionIds
    _resumptions: Resumptions

    async def forward(
        self,
        call: McpCall,
        server: McpServer,
        response: ProviderResponse,
        client: ClientConnection,
        on_listening: Callable[[], None],
    ) -> None:
        headers = self._read_headers(call, server, response)
        is_stream = call.response_headers.get("content-type", "").lower().startswith("text/event-stream")
        if is_stream and response.status < 300:
            if call.is_listening:
                on_listening()
                await self._recorder.end(call)
            await client.start_response(response.status, headers)
            return await self._stream(call, server, response, client)

        body = bytearray()
        while chunk := await response.read():
            body += chunk
            if len(body) > server.max_message_bytes:
                raise too_large(server)
        text = bytes(body)
        if response.status >= 400:
            text = self._recorder.filter_for(call).without_secrets(text)  # an error may echo the server's key
        if call.request_id is not None:
            call.rpc_response = _parse_response(text)
            if call.rpc_response is None and response.status < 300:
                raise server_failed(server, "mcp_bad_reply", "sent no JSON-RPC response")
        await self._recorder.end(call)
        return await client.send_response(response.status, headers, text)

    def _read_headers(self, call: McpCall, server: McpServer, response: ProviderResponse) -> RawHeaders:
        # A challenge is about the gateway's key for that server, and would send the client off to log in.
        headers = [header for header in to_client(response.headers) if header[0] != b"www-authenticate"]
        call.status, call.response_headers = response.status, decode_headers(headers)
        if session := call.response_headers.pop(SESSION_HEADER, None):
            name = SESSION_HEADER.encode()
            headers = [header for header in headers if header[0] != name]
            headers.append((name, self._sessions.for_client(call, server, session).encode()))
            call.session = session
        return headers

    async def _stream(
        self, call: McpCall, server: McpServer, response: ProviderResponse, client: ClientConnection
    ) -> None:
        framer, is_resumable = sse.SseFramer(), False
        while chunk := await response.read():
            if events := framer.feed(chunk):
                is_resumable = is_resumable or events.startswith(b"id:") or b"\nid:" in events
                await self._record_responses(call, server, events)
                await client.write(events)
            if framer.buffered > server.max_message_bytes:
                raise too_large(server)
        rest = framer.flush()
        await self._record_responses(call, server, rest)
        if call.is_recorded or call.request_id is None:
            await self._recorder.end(call)
        elif is_resumable and call.session:
            self._resumptions.expect(call, server)
        else:
            raise server_failed(server, "mcp_broke_off", "ended its stream without a response")
        await client.write(rest, more=False)

    async def _record_responses(self, call: McpCall, server: McpServer, events: bytes) -> None:
        for data in sse.event_data(events):
            if len(data) > server.max_message_bytes:
                raise too_large(server)
            if (rpc_response := _parse_response(data)) is None:
                continue
            if call.request_id is None or rpc_response.id not in (call.request_id, None):
                await asyncio.shield(self._resumptions.complete(call, rpc_response))
            elif not call.is_recorded:
                call.rpc_response = rpc_response
                await self._recorder.end(call)


def _parse_response(text: bytes) -> Message | None:
    with suppress(BadJson):  # it is forwarded anyway, since the client may be able to read it
        message = jsonrpc.read(text)
        return message if message.is_response else None
    return None
