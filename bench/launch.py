"""What each benchmark does first and last."""

import os
import signal
import sys
from collections.abc import Coroutine

import uvloop

from bench.errors import BenchError


def choose_cores() -> tuple[int, int]:
    """One core for the load and the mock, and one for the gateways."""
    if sys.platform != "linux":
        raise BenchError("pinning cores and reading CPU clocks needs Linux")
    cores = sorted(os.sched_getaffinity(0))
    if len(cores) == 1:
        print("There is only one core, so the load shares it with the gateways.", file=sys.stderr)
    return cores[0], cores[-1]


def launch(benchmark: Coroutine[object, object, None]) -> None:
    # Being terminated unwinds like Ctrl-C, which stops the servers.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    try:
        uvloop.run(benchmark)
    except BenchError as error:
        sys.exit(f"bench: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
