"""One process of a stdio server, and the HTTP requests that wait for its responses."""

import asyncio
import os
import sys
import time
from abc import ABC, abstractmethod
from asyncio.subprocess import PIPE
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from counterfoil.config.types import McpServer
from counterfoil.core.errors import HttpError
from counterfoil.gateway.client import JSON
from counterfoil.mcp.call import SESSION_HEADER, McpCall, server_failed
from counterfoil.mcp.stdio.supervisor import NOT_FOUND, NOT_RUNNABLE, SIGNALLED
from counterfoil.upstream.base import ProviderResponse
from counterfoil.wire import jsonrpc, sse
from counterfoil.wire.jsonrpc import Id, Message
from counterfoil.wire.jsontext import BadJson

_SUPERVISOR = (sys.executable, "-I", "-S", str(Path(__file__).with_name("supervisor.py")))
_INHERITED = ("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER")
_STDERR_TAIL_BYTES = 4 << 10
_LINGER_SECONDS = 1
_STREAM = sse.CONTENT_TYPE, (b"cache-control", b"no-cache"), (b"x-accel-buffering", b"no")
_KEEP_ALIVE_SECONDS = 15
_SILENT_TIMEOUTS = 3  # after this many in a row, the process counts as hung


class Process:
    """One run of a stdio server's command."""

    def __init__(self, settings: McpServer, env: Mapping[str, str]) -> None:
        self._settings = settings
        self._env = {name: env[name] for name in _INHERITED if name in env} | dict(settings.env)
        self._unsent = bytearray()
        self._has_unsent = asyncio.Event()
        self._stopping = asyncio.Event()
        self._protocol_error: str | None = None
        self._stderr = b""

    @property
    def is_running(self) -> bool:
        """False as soon as the process begins to stop."""
        return not self._stopping.is_set()

    @property
    def is_backlogged(self) -> bool:
        """Whether the process has stopped reading its input."""
        return len(self._unsent) > 2 * self._settings.max_message_bytes

    @property
    def stderr_tail(self) -> bytes:
        """The end of standard error, in whole lines only, since half of a secret could not be masked."""
        return self._stderr if len(self._stderr) < _STDERR_TAIL_BYTES else self._stderr.partition(b"\n")[2]

    def write(self, line: bytes) -> None:
        self._unsent += line + b"\n"
        self._has_unsent.set()

    def stop(self) -> None:
        self._stopping.set()

    async def run(self, handle: Callable[[Message], None]) -> str:
        """Run until the process and its children are gone. Return how it ended, in words that follow "The server"."""
        theirs, lifeline = os.pipe()
        try:
            supervisor = await asyncio.create_subprocess_exec(
                *(*_SUPERVISOR, str(theirs), *self._settings.command),
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                env=self._env,
                cwd=self._settings.cwd,
                pass_fds=[theirs],
                start_new_session=True,  # Ctrl-C is for the gateway, which lets open calls end first
                limit=self._settings.max_message_bytes,
            )
        except OSError as error:
            os.close(lifeline)
            return f"could not be started in its cwd: {error.strerror}"
        finally:
            os.close(theirs)
        assert supervisor.stdin and supervisor.stdout and supervisor.stderr
        writer = asyncio.create_task(self._write_stdin(supervisor.stdin))
        readers = (
            asyncio.create_task(self._read_stdout(supervisor.stdout, handle)),
            asyncio.create_task(self._read_stderr(supervisor.stderr)),
        )
        ended = asyncio.create_task(supervisor.wait())
        ended.add_done_callback(lambda _: self.stop())
        try:
            await self._stopping.wait()
        finally:
            writer.cancel()
            supervisor.stdin.close()
            os.close(lifeline)
        status = await ended
        await asyncio.wait(readers, timeout=_LINGER_SECONDS)
        for reader in readers:
            reader.cancel()
        return self._protocol_error or _describe_exit(status)

    async def _write_stdin(self, stdin: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):  # it is ending, and `run` will say how
            while await self._has_unsent.wait() and not stdin.is_closing():
                self._has_unsent.clear()
                stdin.write(bytes(self._unsent))
                self._unsent.clear()
                await stdin.drain()

    async def _read_stdout(self, stdout: asyncio.StreamReader, handle: Callable[[Message], None]) -> None:
        try:
            while line := await stdout.readline():
                with suppress(BadJson):  # many servers print a banner
                    handle(jsonrpc.read(line))
        except ValueError:
            self._protocol_error = f"sent a message over its max_message_bytes, {self._settings.max_message_bytes:,}"
        finally:
            self.stop()
        while await stdout.read(1 << 16):
            pass  # a process that is blocked on writing could not exit

    async def _read_stderr(self, stderr: asyncio.StreamReader) -> None:
        while chunk := await stderr.read(1 << 16):
            self._stderr = (self._stderr + chunk)[-_STDERR_TAIL_BYTES:]


def _describe_exit(status: int) -> str:
    if status == NOT_FOUND:
        return "could not be started: its command was not found"
    if status == NOT_RUNNABLE:
        return "could not be started: its command is not a program that may be run"
    if 0 <= status <= SIGNALLED:
        return f"exited with status {status}"
    return f"was ended by signal {abs(status) % SIGNALLED}"


@dataclass
class EmptyResponse:
    """An HTTP response without a body."""

    status: int
    headers: Sequence[tuple[bytes, bytes]] = field(default=())

    async def read(self) -> bytes:
        return b""

    def close(self) -> None:
        pass


class ResponseQueue:
    """The HTTP response to one request: plain JSON if its first message is the result, and otherwise a stream."""

    def __init__(self, call: McpCall, limit: int, on_close: Callable[["ResponseQueue"], None]) -> None:
        self.call = call
        self.status = 200
        self.headers: Sequence[tuple[bytes, bytes]] = _STREAM
        self.has_response = False
        self._limit = limit
        self._on_close = on_close
        self._lines: deque[bytes] = deque()
        self._size = 0
        self._rpc_response: Message | None = None
        self._is_over = False
        self._failure: HttpError | None = None
        self._changed = asyncio.Event()

    def put(self, message: Message) -> None:
        """Queue a message without ever waiting for a slow client, since the process serves other requests too."""
        if self._is_over:
            return
        if self._size > self._limit:
            self.end(HttpError(499, "client_stalled", "The client read more slowly than the server wrote."))
            return
        self._lines.append(message.line)
        self._size += len(self._lines[-1])
        self._changed.set()
        if message.is_response:
            self._rpc_response, self.has_response = message, True
            self.end()

    def end(self, failure: HttpError | None = None) -> None:
        if not self._is_over:
            self._is_over, self._failure = True, failure
            self._changed.set()

    async def wait_for_headers(self, session: str | None) -> None:
        if self.call.info.method == "POST":
            await self._changed.wait()
        if self._failure and not self._lines:
            raise self._failure
        if self._rpc_response and len(self._lines) == 1:
            self.status, self.headers = 200 if session else _http_status(self.call, self._rpc_response), (JSON,)
        if session and not (self.call.is_handshake and self._rpc_response and self._rpc_response.is_error):
            self.headers = (*self.headers, (SESSION_HEADER.encode(), session.encode()))

    async def read(self) -> bytes:
        while not (self._lines or self._is_over):
            self._changed.clear()
            try:
                async with asyncio.timeout(_KEEP_ALIVE_SECONDS):
                    await self._changed.wait()
            except TimeoutError:
                return sse.KEEP_ALIVE
        if not self._lines:
            if self._failure:
                raise self._failure
            return b""
        line = self._lines.popleft()
        self._size -= len(line)
        return line if JSON in self.headers else sse.event(line, "message")

    def close(self) -> None:
        self._on_close(self)


def _http_status(call: McpCall, rpc_response: Message) -> int:
    """Return the status for a response without a session. A 400 to `server/discover` makes a client fall back."""
    refusals = jsonrpc.HEADER_MISMATCH, jsonrpc.MISSING_CAPABILITY, jsonrpc.UNSUPPORTED_VERSION
    if rpc_response.is_error and (call.is_handshake or rpc_response.error_code in refusals):
        return 400
    return 404 if rpc_response.error_code == jsonrpc.METHOD_NOT_FOUND else 200


class Channel(ABC):
    """One process, and the open requests that wait for its messages."""

    session: str | None = None

    def __init__(self, settings: McpServer, process: Process, owner: str) -> None:
        self.owner = owner
        self.process = process
        self.used_at = time.monotonic()
        self.stop_reason: str | None = None  # set if the gateway stopped it
        self.has_ended = asyncio.Event()
        self._settings = settings
        self._open: dict[Id | None, ResponseQueue] = {}  # by the id that the process sees. None is the GET stream
        self._timeouts = 0
        self._idle_timer: asyncio.TimerHandle | None = None

    @property
    def is_idle(self) -> bool:
        return not self._open

    @abstractmethod
    async def send(self, call: McpCall) -> ProviderResponse: ...

    @abstractmethod
    def _route(self, message: Message) -> None:
        """Pass a message from the process to the request that it belongs to."""

    @abstractmethod
    def _on_queue_closed(self, key: Id | None, queue: ResponseQueue) -> None:
        """Clean up after a queue that nobody reads any more."""

    async def run(self, on_message: Callable[[Message], None]) -> str:
        def handle(message: Message) -> None:
            self._timeouts = 0
            on_message(message)
            self._route(message)

        self._restart_idle_timer()
        return await self.process.run(handle)

    def end(self, problem: str) -> None:
        for queue in self._open.values():
            queue.end(server_failed(self._settings, "mcp_server_exited", problem))
        self._cancel_idle_timer()
        self.has_ended.set()

    def stop(self, reason: str) -> None:
        if self.process.is_running:
            self.stop_reason = reason
            self.process.stop()

    def count_timeout(self) -> None:
        self._timeouts += 1
        if self._timeouts >= _SILENT_TIMEOUTS:
            self.stop("it had stopped answering")

    def _write(self, line: bytes) -> None:
        if self.process.is_backlogged:
            raise HttpError(503, "mcp_server_busy", f"MCP server `{self._settings.name}` is not reading its input.")
        self.process.write(line)
        self._restart_idle_timer()

    def _expect(self, key: Id | None, call: McpCall) -> ResponseQueue:
        queue = self._open[key] = ResponseQueue(call, self._settings.max_message_bytes, partial(self._close, key))
        self._cancel_idle_timer()
        return queue

    async def _wait_for_response(self, queue: ResponseQueue) -> ResponseQueue:
        try:
            await queue.wait_for_headers(self.session)
        except BaseException:
            queue.close()
            raise
        return queue

    def _close(self, key: Id | None, queue: ResponseQueue) -> None:
        if self._open.get(key) is queue:
            del self._open[key]
            self._on_queue_closed(key, queue)
            self._restart_idle_timer()

    def _cancel_idle_timer(self) -> None:
        if self._idle_timer:
            self._idle_timer.cancel()

    def _restart_idle_timer(self) -> None:
        self._cancel_idle_timer()
        self.used_at = time.monotonic()
        if self.is_idle and not self.has_ended.is_set():
            loop = asyncio.get_running_loop()
            self._idle_timer = loop.call_later(self._settings.idle_seconds, self.stop, "it was idle")
