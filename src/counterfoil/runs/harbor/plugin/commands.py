"""Runs commands in a bubblewrap sandbox, from Harbor's side."""

import asyncio
import contextlib
import fcntl
import json
import os
import socket
from collections.abc import Mapping, Sequence

from .control import READY, SANDBOX


class SandboxError(RuntimeError):
    """A sandbox could not start, run a command or copy files."""


class Output:
    """Reads a pipe and keeps the start and the end of its output, up to `max_bytes` in all."""

    def __init__(self, max_bytes: int) -> None:
        self._pipe, self.write_fd = os.pipe()
        self._half, self._dropped, self._is_open = max_bytes // 2, 0, True
        self._buffer: bytearray | None = bytearray()
        os.set_blocking(self._pipe, False)
        asyncio.get_running_loop().add_reader(self._pipe, self._read)

    def text(self) -> str:
        """Return the output so far. Anything that a background process writes later is read and discarded."""
        if self._is_open:
            self._read()
        buffer, self._buffer = self._buffer or bytearray(), None
        self._trim(buffer)
        if self._dropped:
            buffer[self._half : self._half] = f"\n[{self._dropped} bytes of output are left out]\n".encode()
        return buffer.decode(errors="replace")

    def _read(self) -> None:
        try:
            chunk = os.read(self._pipe, fcntl.fcntl(self._pipe, fcntl.F_GETPIPE_SZ))
        except BlockingIOError:
            return
        if not chunk:
            asyncio.get_running_loop().remove_reader(self._pipe)
            os.close(self._pipe)
            self._is_open = False
        elif self._buffer is not None:
            self._buffer += chunk
            if len(self._buffer) > 3 * self._half:
                self._trim(self._buffer)

    def _trim(self, buffer: bytearray) -> None:
        self._dropped += max(0, len(buffer) - 2 * self._half)
        del buffer[self._half : -self._half]


class Sandbox:
    """A connection to a sandbox, which Counterfoil starts when this is created."""

    def __init__(self, max_output: int) -> None:
        self._max_output = max_output
        self._channel, inside = socket.socketpair()
        with inside, socket.socket(fileno=os.dup(0)) as control:
            socket.send_fds(control, [SANDBOX], [inside.fileno()])
        self._channel.setblocking(False)

    async def started(self) -> None:
        if (first := await asyncio.get_running_loop().sock_recv(self._channel, 1)) != READY:
            raise SandboxError(f"The sandbox did not start: {(first + await self._read_to_end()).decode().strip()}")

    async def end(self) -> None:
        with self._channel, contextlib.suppress(OSError):  # the sandbox has already exited
            self._channel.shutdown(socket.SHUT_WR)
            await self._read_to_end()

    async def run(
        self, argv: Sequence[str], cwd: str, env: Mapping[str, str], stdin: int | None = None, stdout: int | None = None
    ) -> tuple[int, str, str]:
        """Return a command's exit status, stdout and stderr. Closes the given pipes. Cancelling kills the command."""
        loop = asyncio.get_running_loop()
        if stdin is None:
            stdin, unused = os.pipe()
            os.close(unused)
        out = None
        if stdout is None:
            out = Output(self._max_output)
            stdout = out.write_fd
        errors = Output(self._max_output)
        ours, theirs = socket.socketpair()
        with ours:
            try:
                socket.send_fds(self._channel, [b"."], [theirs.fileno(), stdin, stdout, errors.write_fd])
            finally:
                for descriptor in theirs.detach(), stdin, stdout, errors.write_fd:
                    os.close(descriptor)
            ours.sendall(json.dumps({"argv": argv, "cwd": cwd, "env": env}).encode() + b"\n")
            ours.setblocking(False)
            if not (status := await loop.sock_recv(ours, 1)):
                raise SandboxError("The sandbox ended while a command was running.")
        return status[0], out.text() if out else "", errors.text()

    async def _read_to_end(self) -> bytes:
        output = b""
        while chunk := await asyncio.get_running_loop().sock_recv(self._channel, 4096):
            output = (output + chunk)[-4096:]
        return output
