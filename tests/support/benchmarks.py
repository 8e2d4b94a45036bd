"""Runs a benchmark in a process of its own."""

import subprocess
import sys

from bench.tools import ROOT


def report_of(name, *options, **env):
    """What it prints. It must succeed, and has no environment but `env`."""
    command = [sys.executable, "-m", f"bench.{name}", *options]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout
