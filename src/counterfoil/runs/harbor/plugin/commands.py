"""Harbor's end of a sandbox: has Counterfoil start one, and runs commands in it."""

import asyncio
import contextlib
import fcntl
import json
import os
import socket
from collections.abc import Mapping, Sequence

from .control import READY, SANDBOX


class SandboxError(RuntimeError):
    pass


class Output:
    """Keeps the start and the end of what comes through a pipe."""

    def __init__(self, most: int) -> None:
        self._pipe, self.inlet = os.pipe()
        self._half, self._dropped, self._is_open = most // 2, 0, True
        self._kept: bytearray | None = bytearray()
        os.set_blocking(self._pipe, False)
        asyncio.get_running_loop().add_reader(self._pipe, self._read)

    def text(self) -> str:
        """What has come so far. A child in the background may write on, and is read but not heard."""
        if self._is_open:
            self._read()
        kept, self._kept = self._kept or bytearray(), None
        self._trim(kept)
        if self._dropped:
            kept[self._half : self._half] = f"\n[{self._dropped} bytes of output are left out]\n".encode()
        return kept.decode(errors="replace")

    def _read(self) -> None:
        try:
            piece = os.read(self._pipe, fcntl.fcntl(self._pipe, fcntl.F_GETPIPE_SZ))
        except BlockingIOError:
            return
        if not piece:
            asyncio.get_running_loop().remove_reader(self._pipe)
            os.close(self._pipe)
            self._is_open = False
        elif self._kept is not None:
            self._kept += piece
            if len(self._kept) > 3 * self._half:
                self._trim(self._kept)

    def _trim(self, kept: bytearray) -> None:
        self._dropped += max(0, len(kept) - 2 * self._half)
        del kept[self._half : -self._half]


class Sandbox:
    def __init__(self, most_output: int) -> None:
        self._most_output = most_output
        self._channel, inside = socket.socketpair()
        with inside, socket.socket(fileno=os.dup(0)) as control:
            socket.send_fds(control, [SANDBOX], [inside.fileno()])
        self._channel.setblocking(False)

    async def started(self) -> None:
        if (word := await asyncio.get_running_loop().sock_recv(self._channel, 1)) != READY:
            raise SandboxError(f"The sandbox did not start: {(word + await self._last_words()).decode().strip()}")

    async def end(self) -> None:
        with self._channel, contextlib.suppress(OSError):  # it has ended by itself
            self._channel.shutdown(socket.SHUT_WR)
            await self._last_words()

    async def run(
        self, argv: Sequence[str], cwd: str, env: Mapping[str, str], stdin: int | None = None, stdout: int | None = None
    ) -> tuple[int, str, str]:
        """The exit status and both outputs. Closes the pipes that it is given. Cancelling it kills the command."""
        loop = asyncio.get_running_loop()
        if stdin is None:
            stdin, nothing = os.pipe()
            os.close(nothing)
        out = None
        if stdout is None:
            out = Output(self._most_output)
            stdout = out.inlet
        errors = Output(self._most_output)
        ours, theirs = socket.socketpair()
        with ours:
            try:
                socket.send_fds(self._channel, [b"."], [theirs.fileno(), stdin, stdout, errors.inlet])
            finally:
                for descriptor in theirs.detach(), stdin, stdout, errors.inlet:
                    os.close(descriptor)
            ours.sendall(json.dumps({"argv": argv, "cwd": cwd, "env": env}).encode() + b"\n")
            ours.setblocking(False)
            if not (status := await loop.sock_recv(ours, 1)):
                raise SandboxError("The sandbox ended while a command was running.")
        return status[0], out.text() if out else "", errors.text()

    async def _last_words(self) -> bytes:
        words = b""
        while piece := await asyncio.get_running_loop().sock_recv(self._channel, 4096):
            words = (words + piece)[-4096:]
        return words
