"""Supervises one Harbor process and the sandboxes that it asks for, and leaves none of them running."""

import asyncio
import contextlib
import os
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from counterfoil.runs.harbor.plugin.control import LISTENER, PROXY_LISTENER, SANDBOX
from counterfoil.runs.harbor.plugin.relay import Connect, relay

_POLL_SECONDS = 0.02
_OUTPUT_TAIL_BYTES = 4000


@dataclass(frozen=True)
class ProcessSpec:
    """The command, environment and sockets with which to start Harbor."""

    command: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    directory: Path
    stop_seconds: float  # how long Harbor gets to save its files
    sandbox: Sequence[str] = ()  # the command that starts a sandbox
    listeners: Mapping[bytes, socket.socket] = field(default_factory=dict)  # by LISTENER and PROXY_LISTENER


@dataclass
class ProcessExit:
    """How a Harbor process ended."""

    stopped: bool = False
    overdue: bool = False
    messages: set[bytes] = field(default_factory=set)  # control messages, such as OUT_OF_MEMORY
    output_tail: str = ""


def supervise(
    spec: ProcessSpec, gateway_url: str, proxy: Connect, stop: threading.Event, seconds: float
) -> ProcessExit:
    """Run Harbor until it exits, `stop` is set or `seconds` have passed, relaying its connections."""
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(_Supervisor(spec, gateway_url, proxy).run(stop, time.monotonic() + seconds))


class _Supervisor:
    def __init__(self, spec: ProcessSpec, gateway_url: str, proxy: Connect) -> None:
        gateway = urlsplit(gateway_url)
        is_secure = gateway.scheme == "https"
        port = gateway.port or (443 if is_secure else 80)
        self._connectors: dict[bytes, Connect] = {
            LISTENER: lambda *_: asyncio.open_connection(gateway.hostname, port, ssl=is_secure or None),
            PROXY_LISTENER: proxy,
        }
        self._spec = spec
        self._result = ProcessExit()
        self._tasks: list[asyncio.Task[None]] = []
        self._cleanup = contextlib.ExitStack()

    async def run(self, stop: threading.Event, deadline: float) -> ProcessExit:
        spec, result = self._spec, self._result
        with tempfile.TemporaryFile() as output:
            with self._cleanup:
                for kind, listener in spec.listeners.items():
                    self._spawn(relay(listener, self._connectors[kind]))
                control, inside = self._open_control(may_start_sandbox=True)
                with inside:
                    harbor = self._start(spec.command, spec.env, inside.fileno(), output.fileno(), output.fileno())
                while not _has_ended(harbor) and not (result.stopped or result.overdue):
                    await asyncio.sleep(_POLL_SECONDS)
                    result.stopped, result.overdue = stop.is_set(), time.monotonic() > deadline
                control.shutdown(socket.SHUT_WR)
                deadline = time.monotonic() + spec.stop_seconds
                while not _has_ended(harbor) and time.monotonic() < deadline:
                    await asyncio.sleep(_POLL_SECONDS)
            output.seek(max(0, output.seek(0, os.SEEK_END) - _OUTPUT_TAIL_BYTES))
            result.output_tail = output.read().decode(errors="replace").strip()
        return result

    def _start(self, command: Sequence[str], env: Mapping[str, str], stdin: int, stdout: int, stderr: int) -> int:
        process = subprocess.Popen(
            command,
            env=env,
            cwd=self._spec.directory,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
        )
        self._cleanup.callback(process.wait)
        self._cleanup.callback(os.killpg, process.pid, signal.SIGKILL)
        return process.pid

    def _open_control(self, *, may_start_sandbox: bool) -> tuple[socket.socket, socket.socket]:
        ours, theirs = socket.socketpair()
        loop = asyncio.get_running_loop()
        self._cleanup.enter_context(ours)
        self._cleanup.callback(loop.remove_reader, ours)
        loop.add_reader(ours, self._on_message, ours, may_start_sandbox)
        return ours, theirs

    def _on_message(self, control: socket.socket, may_start_sandbox: bool) -> None:
        message, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not message:
            asyncio.get_running_loop().remove_reader(control)
        elif not descriptors:
            self._result.messages.add(message)
        elif message in self._connectors:
            self._spawn(relay(socket.socket(fileno=descriptors[0]), self._connectors[message]))
        else:
            with socket.socket(fileno=descriptors[0]) as channel:
                if message == SANDBOX and may_start_sandbox:
                    with self._open_control(may_start_sandbox=False)[1] as inside:
                        self._start(self._spec.sandbox, {}, channel.fileno(), inside.fileno(), channel.fileno())

    def _spawn(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.append(asyncio.create_task(work))  # the runner cancels them as it closes


def _has_ended(pid: int) -> bool:
    """Check for an exit without reaping the process, so that its id is not reused before its group is killed."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
