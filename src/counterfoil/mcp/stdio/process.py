"""Starts a stdio server under its supervisor, and reads and writes its lines."""

import asyncio
import os
import sys
from asyncio.subprocess import PIPE
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from counterfoil.config.types import McpServer
from counterfoil.mcp.stdio.supervisor import NOT_FOUND, NOT_RUNNABLE, SIGNALLED
from counterfoil.wire import jsonrpc
from counterfoil.wire.jsonrpc import Message
from counterfoil.wire.jsontext import BadJson

_SUPERVISOR = (sys.executable, "-I", "-S", str(Path(__file__).with_name("supervisor.py")))
_INHERITED = ("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER")
_STDERR_TAIL_BYTES = 4 << 10
_LINGER_SECONDS = 1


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
