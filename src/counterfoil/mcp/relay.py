"""Passes a server's reply to the client, and has the row written before the answer leaves."""

import asyncio
from collections.abc import Callable
from contextlib import suppress

from counterfoil.config.types import McpServer
from counterfoil.gateway.client import ClientConnection
from counterfoil.gateway.headers import to_client
from counterfoil.gateway.request_info import RawHeaders, decode_headers
from counterfoil.mcp import call
from counterfoil.mcp.call import SESSION_HEADER, McpCall
from counterfoil.mcp.recorder import McpRecorder
from counterfoil.mcp.sessions import Resumptions, SessionIds
from counterfoil.upstream.base import ProviderResponse
from counterfoil.wire import jsonrpc, sse
from counterfoil.wire.jsonrpc import Message
from counterfoil.wire.jsontext import BadJson


class Relay:
    def __init__(self, rows: McpRecorder, sessions: SessionIds, resumptions: Resumptions) -> None:
        self._rows = rows
        self._sessions = sessions
        self._resumptions = resumptions

    async def carry(
        self,
        operation: McpCall,
        server: McpServer,
        reply: ProviderResponse,
        client: ClientConnection,
        on_standing: Callable[[], None],
    ) -> None:
        headers = self._take_head(operation, server, reply)
        is_stream = operation.response_headers.get("content-type", "").lower().startswith("text/event-stream")
        if is_stream and reply.status < 300:
            if operation.is_standing:
                on_standing()
                await self._rows.end(operation)
            await client.start_response(reply.status, headers)
            return await self._stream(operation, server, reply, client)

        body = bytearray()
        while piece := await reply.read():
            body += piece
            if len(body) > server.max_message_bytes:
                raise call.too_large(server)
        text = bytes(body)
        if reply.status >= 400:
            text = self._rows.filter_for(operation).without_secrets(text)  # an error may echo the server's key
        if operation.request_id is not None:
            operation.answer = _response_in(text)
            if operation.answer is None and reply.status < 300:
                raise call.server_failed(server, "mcp_bad_reply", "replied with no JSON-RPC answer")
        await self._rows.end(operation)
        return await client.send_response(reply.status, headers, text)

    def _take_head(self, operation: McpCall, server: McpServer, reply: ProviderResponse) -> RawHeaders:
        # A challenge is about the gateway's key for that server, and would send the client off to log in.
        headers = [header for header in to_client(reply.headers) if header[0] != b"www-authenticate"]
        operation.status, operation.response_headers = reply.status, decode_headers(headers)
        if session := operation.response_headers.pop(SESSION_HEADER, None):
            name = SESSION_HEADER.encode()
            headers = [header for header in headers if header[0] != name]
            headers.append((name, self._sessions.for_client(operation, server, session).encode()))
            operation.session = session
        return headers

    async def _stream(
        self, operation: McpCall, server: McpServer, reply: ProviderResponse, client: ClientConnection
    ) -> None:
        framer, is_resumable = sse.SseFramer(), False
        while piece := await reply.read():
            if events := framer.feed(piece):
                is_resumable = is_resumable or events.startswith(b"id:") or b"\nid:" in events
                await self._look_for_answers(operation, server, events)
                await client.write(events)
            if framer.buffered > server.max_message_bytes:
                raise call.too_large(server)
        rest = framer.flush()
        await self._look_for_answers(operation, server, rest)
        if operation.is_recorded or operation.request_id is None:
            await self._rows.end(operation)
        elif is_resumable and operation.session:
            self._resumptions.expect(operation, server)
        else:
            raise call.server_failed(server, "mcp_broke_off", "ended its stream without an answer")
        await client.write(rest, more=False)

    async def _look_for_answers(self, operation: McpCall, server: McpServer, events: bytes) -> None:
        for data in sse.event_data(events):
            if len(data) > server.max_message_bytes:
                raise call.too_large(server)
            if (answer := _response_in(data)) is None:
                continue
            if operation.request_id is None or answer.id not in (operation.request_id, None):
                await asyncio.shield(self._resumptions.answer(operation, answer))
            elif not operation.is_recorded:
                operation.answer = answer
                await self._rows.end(operation)


def _response_in(text: bytes) -> Message | None:
    with suppress(BadJson):  # it passes all the same: the client is the judge of what it can read
        message = jsonrpc.read(text)
        return message if message.is_response else None
    return None
