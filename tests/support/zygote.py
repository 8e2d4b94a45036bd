"""The program of tests/support/launcher.py: imports Counterfoil once, then forks a process for each command."""

import atexit
import gc
import importlib
import json
import os
import pkgutil
import signal
import socket
import sys
from contextlib import suppress

import counterfoil
from counterfoil.cli import main

# What the product imports only once it is running.
LIBRARIES = (
    "alembic.config",
    "anyio._backends._asyncio",
    "psycopg",
    "rich.progress",
    "sqlalchemy.dialects.postgresql",
    "sqlalchemy.dialects.sqlite",
)


def preload():
    gc.disable()
    ours = (module.name for module in pkgutil.walk_packages(counterfoil.__path__, "counterfoil."))
    for name in (*LIBRARIES, *ours):
        if not name.endswith(("__main__", "migrations.env")):  # importing these runs them
            with suppress(Exception):  # a command that needs a broken module imports it again, and fails alone
                importlib.import_module(name)
    if coverage := sys.modules.get("coverage_hook"):
        coverage.save()  # or each fork would save the lines of these imports again
    gc.freeze()  # or each fork would copy all memory at its first collection
    gc.enable()


def reap(*_):
    """Ignoring the signal would do, but `time` would then leave the forks out."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def await_fork(orders):
    """Returns only in a new process, with its line to the test and its three streams."""
    signal.signal(signal.SIGCHLD, reap)
    while descriptors := socket.recv_fds(orders, 1, 4)[1]:
        if os.fork() == 0:
            orders.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return socket.socket(fileno=descriptors[0]), descriptors[1:]
        for descriptor in descriptors:
            os.close(descriptor)
    os._exit(0)


def leave_a_parent(line, streams):
    """Only a parent learns how a process ends. This one tells the test the id, and later the status."""
    if pid := os.fork():
        try:
            for descriptor in streams:
                os.close(descriptor)
            line.sendall(b"%11d" % pid)
            line.sendall(b"%11d" % os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
        finally:
            os._exit(0)


def become(order, streams):
    for number, descriptor in enumerate(streams):
        os.dup2(descriptor, number)
        os.close(descriptor)
    for number, name in enumerate(("stdin", "stdout", "stderr")):
        # As the interpreter would have opened it, on this file.
        errors, buffering = getattr(sys, name).errors, 1 if name == "stderr" else -1
        stream = os.fdopen(number, "w" if number else "r", buffering, "utf-8", errors, "\n", closefd=False)
        setattr(sys, name, stream)
    os.chdir(order["cwd"])
    os.environ.update(order["env"])
    sys.argv = order["command"]


def leave(status):
    """Ends as the interpreter would, but spares it taking every module apart, which is half of a short command."""
    gc.collect()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


if __name__ == "__main__":
    preload()
    line, streams = await_fork(socket.socket(fileno=int(sys.argv[1])))
    leave_a_parent(line, streams)
    with line, line.makefile("rb") as reader:
        become(json.loads(reader.readline()), streams)
    try:
        main()
    except SystemExit as end:
        atexit.register(leave, 1 if isinstance(end.code, str) else end.code or 0)
        raise
