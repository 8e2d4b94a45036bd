"""Starts `counterfoil` as a real process without its second of imports, by forking one that has done them."""

import atexit
import json
import os
import select
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

COMMAND = str(Path(sys.executable).with_name("counterfoil"))

# The interpreter and the libraries read these as they load, which is before the fork.
READ_EARLY = ("PYTHON", "LANG", "LC_", "LD_", "TZ", "SSL_", "AIOHTTP_")

COVERAGE = sys.modules.get("coverage_hook")  # loaded only under scripts/coverage


def _network():
    """Identifies this thread's network namespace, which the Docker tests change."""
    link = Path("/proc/thread-self/ns/net")
    return link.readlink() if link.exists() else None


@cache
def _zygote(network):
    """Each network namespace has its own, since a fork stays in its parent's."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [sys.executable, "-P", Path(__file__).with_name("zygote.py"), str(theirs.fileno())]
        process = subprocess.Popen(
            command, env={}, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL
        )
    atexit.register(process.wait)
    atexit.register(ours.close)
    return ours


def _save_coverage_before(number, process):
    """Under scripts/coverage, has a process that is about to be killed save its data and kill itself."""
    if COVERAGE and number == signal.SIGKILL:
        process.send_signal(COVERAGE.SAVE_AND_DIE)
        with suppress(subprocess.TimeoutExpired):  # it is stopped or stuck
            process.wait(10)


class Fresh(subprocess.Popen):
    def send_signal(self, number):
        _save_coverage_before(number, self)
        super().send_signal(number)


class Forked:
    """The parts of `subprocess.Popen` that the tests use."""

    def __init__(self, args, cwd, env, streams):
        self.args, self.returncode = args, None
        self._line, theirs = socket.socketpair()
        with theirs:
            socket.send_fds(_zygote(_network()), [b"."], [theirs.fileno(), *(stream.fileno() for stream in streams)])
        self._line.sendall(json.dumps({"command": args, "cwd": cwd, "env": env}, default=os.fsdecode).encode() + b"\n")
        self.pid = self._next_number()

    def _next_number(self):
        return int(self._line.recv(11, socket.MSG_WAITALL))

    def _ends_within(self, seconds):
        if self.returncode is None and select.select([self._line], [], [], seconds)[0]:
            with self._line:
                self.returncode = self._next_number()
        return self.returncode is not None

    def poll(self):
        self._ends_within(0)
        return self.returncode

    def wait(self, timeout=None):
        if not self._ends_within(timeout):
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        _save_coverage_before(number, self)
        if self.poll() is None:
            with suppress(ProcessLookupError):  # it has ended, and its status is on the way
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def _can_fork(env, fresh):
    return not fresh and not any(name.startswith(READ_EARLY) for name in env)


def launch(args, cwd, env, output, fresh=False):
    """With `fresh`, it is the installed command in an interpreter of its own."""
    with Path(os.devnull).open("rb") as nothing:
        if _can_fork(env, fresh):
            return Forked([COMMAND, *args], cwd, env, (nothing, output, output))
        return Fresh([COMMAND, *args], cwd=cwd, env=env, stdin=nothing, stdout=output, stderr=output)


def run(args, cwd, env, stdin="", fresh=False, timeout=60):
    """As `subprocess.run`, with text on all three streams."""
    command = [COMMAND, *args]
    if not _can_fork(env, fresh):
        return subprocess.run(command, cwd=cwd, env=env, input=stdin, capture_output=True, text=True, timeout=timeout)
    with ThreadPoolExecutor(3) as pool:
        with ExitStack() as theirs:
            (source, feed), (out, out_end), (err, err_end) = (_pipe() for _ in range(3))
            process = Forked(command, cwd, env, [theirs.enter_context(end) for end in (source, out_end, err_end)])
        fed, stdout, stderr = pool.submit(_feed, feed, stdin), pool.submit(_drain, out), pool.submit(_drain, err)
        try:
            status = process.wait(timeout)
        finally:
            process.kill()
    fed.result()
    return subprocess.CompletedProcess(command, status, stdout.result(), stderr.result())


def _pipe():
    reading, writing = os.pipe()
    return os.fdopen(reading), os.fdopen(writing, "w")


def _feed(pipe, text):
    with suppress(BrokenPipeError), pipe:  # a command need not read its input
        pipe.write(text)


def _drain(pipe):
    with pipe:
        return pipe.read()
