"""Watches over one Harbor process and the sandboxes that it asks for, and leaves none of them behind."""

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
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from counterfoil.runs.harbor.plugin.control import LISTENER, SANDBOX
from counterfoil.runs.harbor.plugin.relay import relay

_POLL_SECONDS = 0.02
_LAST_WORDS = 4000


@dataclass(frozen=True)
class ProcessSpec:
    command: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    folder: Path
    stop_seconds: float  # that Harbor gets to save what was written
    sandbox: Sequence[str] = ()  # the command that starts one
    listener: socket.socket | None = None  # whose connections are for the gateway


@dataclass
class ProcessExit:
    stopped: bool = False
    overdue: bool = False
    news: set[bytes] = field(default_factory=set)  # from the sandboxes
    last_words: str = ""


def supervise(launch: ProcessSpec, gateway_url: str, stop: threading.Event, seconds: float) -> ProcessExit:
    with asyncio.Runner(loop_factory=asyncio.SelectorEventLoop) as runner:
        return runner.run(_Supervisor(launch, gateway_url).run(stop, time.monotonic() + seconds))


class _Supervisor:
    def __init__(self, launch: ProcessSpec, gateway_url: str) -> None:
        gateway = urlsplit(gateway_url)
        is_secure = gateway.scheme == "https"
        port = gateway.port or (443 if is_secure else 80)
        self._connect = partial(asyncio.open_connection, gateway.hostname, port, ssl=is_secure or None)
        self._launch = launch
        self._ending = ProcessExit()
        self._tasks: list[asyncio.Task[None]] = []
        self._started = contextlib.ExitStack()

    async def run(self, stop: threading.Event, deadline: float) -> ProcessExit:
        launch, ending = self._launch, self._ending
        with tempfile.TemporaryFile() as output:
            with self._started:
                if launch.listener:
                    self._begin(relay(launch.listener, self._connect))
                control, inside = self._open_control(may_ask=True)
                with inside:
                    harbor = self._start(launch.command, launch.env, inside.fileno(), output.fileno(), output.fileno())
                while not _has_ended(harbor) and not (ending.stopped or ending.overdue):
                    await asyncio.sleep(_POLL_SECONDS)
                    ending.stopped, ending.overdue = stop.is_set(), time.monotonic() > deadline
                control.shutdown(socket.SHUT_WR)
                deadline = time.monotonic() + launch.stop_seconds
                while not _has_ended(harbor) and time.monotonic() < deadline:
                    await asyncio.sleep(_POLL_SECONDS)
            output.seek(max(0, output.seek(0, os.SEEK_END) - _LAST_WORDS))
            ending.last_words = output.read().decode(errors="replace").strip()
        return ending

    def _start(self, command: Sequence[str], env: Mapping[str, str], stdin: int, stdout: int, stderr: int) -> int:
        process = subprocess.Popen(
            command, env=env, cwd=self._launch.folder, stdin=stdin, stdout=stdout, stderr=stderr, start_new_session=True
        )
        self._started.callback(process.wait)
        self._started.callback(os.killpg, process.pid, signal.SIGKILL)
        return process.pid

    def _open_control(self, *, may_ask: bool) -> tuple[socket.socket, socket.socket]:
        ours, theirs = socket.socketpair()
        loop = asyncio.get_running_loop()
        self._started.enter_context(ours)
        self._started.callback(loop.remove_reader, ours)
        loop.add_reader(ours, self._hear, ours, may_ask)
        return ours, theirs

    def _hear(self, control: socket.socket, may_ask: bool) -> None:
        word, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not word:
            asyncio.get_running_loop().remove_reader(control)
        elif not descriptors:
            self._ending.news.add(word)
        elif word == LISTENER:
            self._begin(relay(socket.socket(fileno=descriptors[0]), self._connect))
        else:
            with socket.socket(fileno=descriptors[0]) as channel:
                if word == SANDBOX and may_ask:
                    with self._open_control(may_ask=False)[1] as inside:
                        self._start(self._launch.sandbox, {}, channel.fileno(), inside.fileno(), channel.fileno())

    def _begin(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.append(asyncio.create_task(work))  # the runner cancels them as it closes


def _has_ended(pid: int) -> bool:
    """Leaves it unreaped, so that its id is still its own when its group is killed."""
    return os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None
