"""One run of a stdio server, under its keeper."""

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

_KEEPER = (sys.executable, "-I", "-S", str(Path(__file__).with_name("supervisor.py")))
_INHERITED = ("HOME", "LANG", "LC_ALL", "LOGNAME", "PATH", "SHELL", "TERM", "TMPDIR", "TZ", "USER")
_LAST_WORDS = 4 << 10  # bytes of standard error
_LINGER_SECONDS = 1


class Process:
    def __init__(self, settings: McpServer, env: Mapping[str, str]) -> None:
        self._settings = settings
        self._env = {name: env[name] for name in _INHERITED if name in env} | dict(settings.env)
        self._unsent = bytearray()
        self._has_unsent = asyncio.Event()
        self._is_unwanted = asyncio.Event()
        self._fault: str | None = None
        self._stderr = b""

    @property
    def is_wanted(self) -> bool:
        """False from the moment that it begins to end."""
        return not self._is_unwanted.is_set()

    @property
    def is_behind(self) -> bool:
        """Whether it has stopped reading what it is sent."""
        return len(self._unsent) > 2 * self._settings.max_message_bytes

    @property
    def last_words(self) -> bytes:
        """Whole lines only: no mask would find the half of a secret."""
        return self._stderr if len(self._stderr) < _LAST_WORDS else self._stderr.partition(b"\n")[2]

    def write(self, line: bytes) -> None:
        self._unsent += line + b"\n"
        self._has_unsent.set()

    def stop(self) -> None:
        self._is_unwanted.set()

    async def run(self, hear: Callable[[Message], None]) -> str:
        """Returns when nothing of it is left. The result completes "The server ..."."""
        theirs, lifeline = os.pipe()
        try:
            keeper = await asyncio.create_subprocess_exec(
                *(*_KEEPER, str(theirs), *self._settings.command),
                stdin=PIPE,
                stdout=PIPE,
                stderr=PIPE,
                env=self._env,
                cwd=self._settings.cwd,
                pass_fds=[theirs],
                start_new_session=True,  # Ctrl-C is for the gateway, which lets open operations end first
                limit=self._settings.max_message_bytes,
            )
        except OSError as error:
            os.close(lifeline)
            return f"could not be started in its cwd: {error.strerror}"
        finally:
            os.close(theirs)
        assert keeper.stdin and keeper.stdout and keeper.stderr
        writer = asyncio.create_task(self._feed(keeper.stdin))
        readers = (
            asyncio.create_task(self._listen(keeper.stdout, hear)),
            asyncio.create_task(self._keep_last_words(keeper.stderr)),
        )
        ended = asyncio.create_task(keeper.wait())
        ended.add_done_callback(lambda _: self.stop())
        try:
            await self._is_unwanted.wait()
        finally:
            writer.cancel()
            keeper.stdin.close()
            os.close(lifeline)
        status = await ended
        await asyncio.wait(readers, timeout=_LINGER_SECONDS)
        for reader in readers:
            reader.cancel()
        return self._fault or _in_words(status)

    async def _feed(self, stdin: asyncio.StreamWriter) -> None:
        with suppress(ConnectionError):  # it is ending, and `run` will say how
            while await self._has_unsent.wait() and not stdin.is_closing():
                self._has_unsent.clear()
                stdin.write(bytes(self._unsent))
                self._unsent.clear()
                await stdin.drain()

    async def _listen(self, stdout: asyncio.StreamReader, hear: Callable[[Message], None]) -> None:
        try:
            while line := await stdout.readline():
                with suppress(BadJson):  # many a server prints a greeting
                    hear(jsonrpc.read(line))
        except ValueError:
            self._fault = f"sent a message over its max_message_bytes, {self._settings.max_message_bytes:,}"
        finally:
            self.stop()
        while await stdout.read(1 << 16):
            pass  # or it could not end while it writes

    async def _keep_last_words(self, stderr: asyncio.StreamReader) -> None:
        while piece := await stderr.read(1 << 16):
            self._stderr = (self._stderr + piece)[-_LAST_WORDS:]


def _in_words(status: int) -> str:
    if status == NOT_FOUND:
        return "could not be started: its command was not found"
    if status == NOT_RUNNABLE:
        return "could not be started: its command is not a program that may be run"
    return (
        f"exited with status {status}" if 0 <= status <= SIGNALLED else f"was ended by signal {abs(status) % SIGNALLED}"
    )
