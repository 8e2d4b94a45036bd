"""Runs a stdio server, and makes sure that none of it outlives it or the gateway: `supervisor.py LIFELINE COMMAND...`

The lifeline is a pipe that only the gateway holds open, so it closes however the gateway ends.
This is a program of its own, and imports nothing of ours.
"""

import ctypes
import os
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

NOT_RUNNABLE, NOT_FOUND, SIGNALLED = 126, 127, 128  # as in a shell
_GRACE_SECONDS = 1
_PR_SET_CHILD_SUBREAPER = 36


def supervise(lifeline: int, command: list[str]) -> int:
    os.set_inheritable(lifeline, False)
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # a child that leaves the group becomes ours
    try:
        server = os.posix_spawnp(command[0], command, os.environ, setpgroup=0, setsigdef=[signal.SIGPIPE])
    except OSError as error:
        return NOT_FOUND if isinstance(error, FileNotFoundError) else NOT_RUNNABLE
    os.closerange(0, 2)
    signal.signal(signal.SIGTERM, lambda *_: _signal_group(server, signal.SIGTERM))
    threading.Thread(target=_stop_when_closed, args=(lifeline, server), daemon=True).start()
    ended, status = os.wait()
    while ended != server:
        ended, status = os.wait()
    _signal_group(server, signal.SIGKILL)
    while orphans := _children():
        for orphan in orphans:
            os.kill(orphan, signal.SIGKILL)
            os.waitpid(orphan, 0)
    code = os.waitstatus_to_exitcode(status)
    return code if code >= 0 else SIGNALLED - code


def _stop_when_closed(lifeline: int, server: int) -> None:
    """Once the lifeline closes, signal the server in the order that MCP specifies. Its input is closed by then."""
    os.read(lifeline, 1)
    for number in (signal.SIGTERM, signal.SIGKILL):
        time.sleep(_GRACE_SECONDS)
        _signal_group(server, number)


def _signal_group(group: int, number: int) -> None:
    with suppress(ProcessLookupError, PermissionError):  # the group is empty; macOS raises the latter
        os.killpg(group, number)


def _children() -> list[int]:
    found = []
    for stat in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):  # it has just ended
            if int((stat / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(stat.name))
    return found


if __name__ == "__main__":
    sys.exit(supervise(int(sys.argv[1]), sys.argv[2:]))
