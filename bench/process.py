"""A process tree pinned to one core, and what Linux knows of its CPU time and memory."""

import os
import subprocess
import time
from pathlib import Path

import psutil


class PinnedProcess:
    """Runs in `folder` with an empty home, and sees no environment but `env`."""

    def __init__(self, command: list[str], folder: Path, env: dict[str, str], core: int) -> None:
        home = folder / "home"
        home.mkdir()
        self._log = folder / "output.log"
        self.started = time.monotonic()
        # A child inherits our cores, so it is pinned before it can count them or start a thread.
        our_cores = os.sched_getaffinity(0)
        os.sched_setaffinity(0, {core})
        try:
            with self._log.open("wb") as log:
                self._root = psutil.Popen(
                    command,
                    cwd=folder,
                    env={"PATH": "/usr/bin:/bin", "HOME": str(home), **env},
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=subprocess.STDOUT,
                )
        finally:
            os.sched_setaffinity(0, our_cores)
        self.pid: int = self._root.pid

    @property
    def running(self) -> bool:
        return self._root.poll() is None

    def last_output(self) -> str:
        return self._log.read_text(errors="replace")[-3000:]

    def cpu_seconds(self) -> float:
        """User and system time of the whole tree, with the threads and children that have ended."""
        return sum(_own_cpu_seconds(process.pid) + _reaped_cpu_seconds(process) for process in self._tree())

    def resident_mb(self) -> float:
        return sum(status_mb(process.pid, "VmRSS") for process in self._tree())

    def peak_resident_mb(self) -> float:
        return sum(status_mb(process.pid, "VmHWM") for process in self._tree())

    def stop(self) -> None:
        if not self.running:
            return
        tree = self._tree()
        self._root.terminate()
        _, survivors = psutil.wait_procs(tree, timeout=10)
        for process in survivors:
            process.kill()
        self._root.wait()

    def _tree(self) -> list[psutil.Process]:
        return [self._root, *self._root.children(recursive=True)]


def _own_cpu_seconds(pid: int) -> float:
    # /proc counts in 10 ms ticks. This is the clock that clock_getcpuclockid(3) names, which counts nanoseconds.
    return time.clock_gettime((~pid << 3) | 2)


def _reaped_cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.children_user + times.children_system


def status_mb(pid: int, name: str) -> float:
    fields = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
    return int(fields[name].removesuffix("kB")) * 1024 / 1e6
