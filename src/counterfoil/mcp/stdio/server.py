"""Starts, finds and bounds the processes of one stdio server."""

import asyncio
import base64
import math
import time
from collections.abc import Mapping
from contextlib import suppress

from counterfoil.config.types import McpServer
from counterfoil.core.errors import HttpError
from counterfoil.mcp.call import McpCall, no_such_session, server_failed
from counterfoil.mcp.recorder import McpRecorder, kind_of
from counterfoil.mcp.stdio.channel import Channel
from counterfoil.mcp.stdio.process import Process
from counterfoil.mcp.stdio.responses import Empty
from counterfoil.mcp.stdio.session import Session, SharedProcess
from counterfoil.upstream.base import ProviderResponse
from counterfoil.wire import jsonrpc
from counterfoil.wire.jsonrpc import Message

_FIRST_PAUSE_SECONDS = 0.25
_LONGEST_PAUSE_SECONDS = 30
_LONGEST_WAIT_SECONDS = 0.5  # a request sits out a pause up to this long, and is refused during a longer one


class StdioServer:
    def __init__(self, settings: McpServer, env: Mapping[str, str], rows: McpRecorder) -> None:
        self.settings = settings
        self.trouble: str | None = None
        self._env = env
        self._rows = rows
        self._channels: dict[Channel, asyncio.Task[None]] = {}
        self._starting = asyncio.Lock()
        self._pause = self._paused_until = 0.0

    @property
    def process_count(self) -> int:
        return len(self._channels)

    async def send(self, operation: McpCall) -> ProviderResponse:
        message = operation.message
        if operation.session:
            if (channel := self._find(operation)) is None:
                raise no_such_session()
            return await channel.send(operation)
        if message is None:
            return Empty(405, [(b"allow", b"POST")])
        if not message.is_request:
            return Empty(202)  # with no session, it cannot be told whose request a notification means
        if operation.method == "initialize":
            return await (await self._start(Session, operation)).send(operation)
        if message.meta(jsonrpc.PROTOCOL_VERSION) is None:
            problem = "Send the Mcp-Session-Id that `initialize` gave, or the protocol version in `params._meta`."
            raise HttpError(400, "mcp_session_missing", problem)
        check_headers(operation.headers, message)
        return await (self._find(operation) or await self._start(SharedProcess, operation)).send(operation)

    def give_up(self, operation: McpCall) -> None:
        """In a session, hanging up cancels nothing. So only the client's own hang-up goes without a notice."""
        assert operation.verdict is not None and operation.request_id is not None
        channel = None if operation.method == "initialize" else self._find(operation)
        if isinstance(channel, Session) and operation.verdict.status != 499:
            channel.cancel(operation.request_id)
        if channel and operation.verdict.status == 504:
            channel.note_timeout()

    async def close(self, reason: str) -> None:
        for channel in self._channels:
            channel.stop(reason)
        await asyncio.gather(*self._channels.values())

    def _find(self, operation: McpCall) -> Channel | None:
        for channel in self._channels:
            if (channel.owner, channel.session) == (operation.owner, operation.session) and channel.process.is_wanted:
                return channel
        return None

    async def _start(self, kind: type[Session | SharedProcess], operation: McpCall) -> Channel:
        async with self._starting:
            if kind is SharedProcess and (started_meanwhile := self._find(operation)):
                return started_meanwhile
            await self._sit_out_pause()
            if len(self._channels) >= self.settings.max_processes:
                await self._make_room(operation.owner)
            channel = kind(self.settings, Process(self.settings, self._env), operation.owner)
            self._channels[channel] = asyncio.create_task(self._run(channel, operation))
            return channel

    async def _sit_out_pause(self) -> None:
        seconds = self._paused_until - time.monotonic()
        if seconds > _LONGEST_WAIT_SECONDS:
            message = f"{self.trouble} It is not started again for {math.ceil(seconds)} s."
            raise HttpError(503, "mcp_server_down", message, headers={"retry-after": str(math.ceil(seconds))})
        if seconds > 0:
            await asyncio.sleep(seconds)

    async def _make_room(self, owner: str) -> None:
        """No key can push out the session of another."""
        spare = [
            channel
            for channel in self._channels
            if not channel.process.is_wanted
            or (channel.is_idle and (channel.session is None or channel.owner == owner))
        ]
        if not spare:
            message = (
                f"MCP server `{self.settings.name}` is using all its max_processes, {self.settings.max_processes}."
            )
            raise HttpError(503, "mcp_server_busy", message, headers={"retry-after": "1"})
        channel = min(spare, key=lambda each: (each.process.is_wanted, each.session is not None, each.used_at))
        channel.stop("its place was needed")
        await channel.has_ended.wait()

    async def _run(self, channel: Channel, opener: McpCall) -> None:
        has_spoken = False

        def hear(message: Message) -> None:
            nonlocal has_spoken
            if message.is_response:
                self.trouble, self._pause, self._paused_until = "", 0, 0
            if not has_spoken:
                has_spoken = True
                self._rows.note_process(opener, "server_start", "A client needed it.", failed=False)

        what = "was lost"
        try:
            what = await channel.run(hear)
        finally:
            del self._channels[channel]
            if channel.stop_reason:
                what = f"was stopped{'' if has_spoken else ' before it had answered'}: {channel.stop_reason}"
            why, failed = server_failed(self.settings, "", what).message, not (has_spoken and channel.stop_reason)
            if failed:
                self.trouble = why
            if not channel.stop_reason:
                self._pause = min(2 * self._pause or _FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS)
                self._paused_until = time.monotonic() + self._pause
            channel.end(what)
            name = "server_stop" if has_spoken else "server_start"
            self._rows.note_process(opener, name, why, failed, channel.process.last_words if failed else b"")


def check_headers(headers: dict[str, str], request: Message) -> None:
    """For a server that will never see the headers: whatever stands in front of the gateway may have relied on them."""
    named_by = kind_of(request.method).named_by
    in_body = {
        "mcp-protocol-version": request.meta(jsonrpc.PROTOCOL_VERSION),
        "mcp-method": request.method,
        "mcp-name": request.param(named_by) if named_by else None,
    }
    for name, value in in_body.items():
        if value is not None and name in headers and _decoded(headers[name]) != value:
            raise HttpError(400, "header_mismatch", f"The header `{name}` does not match the body.")


def _decoded(value: str) -> str:
    if value.startswith("=?base64?") and value.endswith("?="):
        with suppress(ValueError):  # then it matches nothing
            return base64.b64decode(value[9:-2], validate=True).decode()
    return value
