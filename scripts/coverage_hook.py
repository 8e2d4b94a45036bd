"""Measures the process that imports it. While scripts/coverage runs, every interpreter of .venv does so at start."""

import atexit
import os
import signal
import sys
from contextlib import suppress
from pathlib import Path

import coverage

ROOT = Path(sys.prefix).resolve().parent
SAVE_AND_DIE = signal.SIGPROF  # tests/support/launcher.py sends it in place of SIGKILL, which would lose the data

# With `source` from pyproject.toml, each of thousands of processes would walk the tree when it saves.
_measurement = coverage.Coverage(
    config_file=False,
    data_file=ROOT / ".coverage-data/lines",
    data_suffix=True,
    include=[f"{ROOT}/src/*", f"{ROOT}/sdk/src/*"],
)
_measurement.set_option("run:disable_warnings", ["no-data-collected"])
_exit_now = os._exit


def save():
    with suppress(OSError, coverage.CoverageException):  # some tests take away the right to write, or the disk
        _measurement.save()


def _save_and_exit(status):
    try:
        save()
    finally:
        _exit_now(status)


def _save_and_die(*_):
    try:
        save()
    finally:
        os.kill(os.getpid(), signal.SIGKILL)


atexit.register(save)
os._exit = _save_and_exit
signal.signal(SAVE_AND_DIE, _save_and_die)
_measurement.start()
