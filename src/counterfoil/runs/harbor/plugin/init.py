"""Process 1 of a bubblewrap sandbox. When it exits, the kernel ends every other process there."""

import contextlib
import ctypes
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from . import usage
from .control import OUT_OF_DISK, OUT_OF_MEMORY, PROXY_LISTENER, PROXY_PORT, READY, send_listener

WATCH_SECONDS = 0.1
PR_SET_DUMPABLE = 4


class Init:
    """Starts Harbor's commands, reaps them, and enforces the memory and disk limits."""

    def __init__(self, memory: int, processes: int) -> None:
        self._harbor, self._control = socket.socket(fileno=0), socket.socket(fileno=1)
        self._memory, self._processes = memory, processes
        self._running: dict[socket.socket, subprocess.Popen[bytes]] = {}
        self._reported: set[bytes] = set()

    def serve(self) -> None:
        woken, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGINT, signal.SIG_DFL)  # process 1 gets only the signals that it handles
        send_listener(self._control)
        send_listener(self._control, PROXY_LISTENER, PROXY_PORT)
        self._harbor.sendall(READY)
        watched_at = 0.0
        while True:
            sources: list[int | socket.socket] = [woken, self._harbor, *self._running]
            for ready in select.select(sources, [], [], WATCH_SECONDS)[0]:
                if ready is self._harbor:
                    self._start()
                elif isinstance(ready, socket.socket):
                    self._kill_command(ready)
                else:
                    os.read(woken, 4096)
            if time.monotonic() > watched_at + WATCH_SECONDS:
                self._watch()
                watched_at = time.monotonic()
            self._reap()

    def _start(self) -> None:
        _, descriptors, _, _ = socket.recv_fds(self._harbor, 1, 4)
        if not descriptors:
            sys.exit()
        caller = socket.socket(fileno=descriptors[0])
        stdin, stdout, stderr = descriptors[1:]
        try:
            with caller.makefile("rb") as lines:
                request = json.loads(lines.readline())
            self._running[caller] = subprocess.Popen(
                request["argv"],
                cwd=request["cwd"],
                env=request["env"],
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                preexec_fn=self._set_limits,
            )
        except (OSError, ValueError) as error:
            with contextlib.suppress(BrokenPipeError):
                os.write(stderr, f"The command could not start: {error}\n".encode(errors="replace")[:4096])
            _send_status(caller, 126)
        finally:
            for descriptor in stdin, stdout, stderr:
                os.close(descriptor)

    def _set_limits(self) -> None:
        # Not on process 1 itself, which has to fetch the files of a sandbox that has used up its processes.
        limit = resource.getrlimit(resource.RLIMIT_NPROC)[1]
        limit = self._processes if limit == resource.RLIM_INFINITY else min(limit, self._processes)
        resource.setrlimit(resource.RLIMIT_NPROC, (limit, limit))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.nice(5)

    def _kill_command(self, caller: socket.socket) -> None:
        with caller, contextlib.suppress(ProcessLookupError):
            os.killpg(self._running.pop(caller).pid, signal.SIGKILL)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                for caller, command in list(self._running.items()):
                    if command.pid == ended[0]:
                        command.returncode = code = os.waitstatus_to_exitcode(ended[1])
                        del self._running[caller]
                        self._watch_disk()
                        _send_status(caller, code if code >= 0 else 128 - code)

    def _watch(self) -> None:
        self._watch_disk()
        if usage.memory_exceeds(self._memory):
            self._report(OUT_OF_MEMORY)
            with contextlib.suppress(ProcessLookupError):
                os.kill(-1, signal.SIGKILL)

    def _watch_disk(self) -> None:
        if os.statvfs("/").f_bavail == 0:
            self._report(OUT_OF_DISK)

    def _report(self, message: bytes) -> None:
        if message not in self._reported:
            self._reported.add(message)
            self._control.sendall(message)


def _send_status(caller: socket.socket, status: int) -> None:
    with caller, contextlib.suppress(ConnectionError):  # it may have stopped waiting
        caller.sendall(bytes([status]))


def main() -> None:
    if os.getpid() != 1:
        sys.exit("This runs only as process 1 of a sandbox, since it kills every process that it can see.")
    Path("/proc/self/oom_score_adj").write_text("1000")  # if memory runs out, the sandbox is killed first
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 0)  # commands can neither trace this process nor take its sockets
    os.umask(0o022)
    Path("/etc/passwd").write_text("root:x:0:0:root:/root:/bin/bash\nnobody:x:65534:65534::/:/bin/false\n")
    Path("/etc/group").write_text("root:x:0:\nnogroup:x:65534:\n")
    Path("/etc/hosts").write_text("127.0.0.1 localhost sandbox\n")
    Init(memory=int(sys.argv[1]) << 20, processes=int(sys.argv[2])).serve()


if __name__ == "__main__":
    main()
