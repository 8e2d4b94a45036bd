"""Measures what `record` adds to a command, the sidecar's start and memory, and reading the sidecar's files."""

import argparse
import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bench import load, recipes
from bench.errors import BenchError
from bench.launch import choose_cores, launch
from bench.server import serve
from bench.workloads import agent
from counterfoil.formats.sidecar import PAYLOADS

PROGRAM = str(Path(sys.executable).with_name("counterfoil"))
REPEATS = 5

Figure = tuple[str, float, float]  # with its target


def seconds_for(folder: Path, *command: str) -> float:
    def once() -> float:
        started = time.monotonic()
        done = subprocess.run(command, cwd=folder, env={"PATH": os.defpath, "HOME": str(folder)}, capture_output=True)
        if done.returncode:
            raise BenchError(f"{' '.join(command)} failed: {done.stderr.decode()}")
        return time.monotonic() - started

    return median(once() for _ in range(REPEATS))


def sidecar(mock_port: int, folder: Path) -> recipes.Recipe:
    port = recipes.free_port()
    env = {
        "UPSTREAM_BASE_URL": f"http://127.0.0.1:{mock_port}/v1",
        "PROXY_DATA_DIR": str(folder),
        "MAX_COST_USD": "1000",
    }
    return recipes.Recipe("sidecar", "", port, [PROGRAM, "sidecar", "--port", str(port)], "/healthz", env=env)


async def measure(turns: int, folder: Path, load_core: int, core: int) -> list[Figure]:
    async with serve(recipes.mock(), load_core) as mock:
        upstream = f"http://127.0.0.1:{mock.recipe.port}"
        added = seconds_for(folder, PROGRAM, "record", "--upstream", upstream, "-o", "run.cfr", "--", "true")
        starts = []
        for _ in range(REPEATS):
            async with serve(sidecar(mock.recipe.port, folder / "files"), core) as server:
                starts.append(server.start_seconds)
        async with serve(sidecar(mock.recipe.port, folder / "files"), core) as server:
            await call(server.url, islice(agent().bodies(), turns))
            peak = server.process.peak_resident_mb()
    size = f"{(folder / 'files' / PAYLOADS).stat().st_size / 2**20:.0f} MiB"
    return [
        ("`record` adds to a command, s", added - seconds_for(folder, "true"), 1.5),
        ("The sidecar starts, s", median(starts), 1),
        (f"Its peak memory over {turns:,} turns, MB", peak, 100),
        (f"`logs` on its {size}, s", seconds_for(folder, PROGRAM, "logs", "files"), 3),
        (f"`logs last` on its {size}, s", seconds_for(folder, PROGRAM, "logs", "files", "last"), 3),
        (f"`usage` on its {size}, s", seconds_for(folder, PROGRAM, "usage", "files"), 3),
    ]


async def call(url: str, bodies: Iterator[bytes]) -> None:
    async def keep_calling() -> None:
        for body in bodies:
            async with session.post("/api/v1/chat/completions", data=body) as reply:
                load.check_reply(reply.status, await reply.read(), None)

    async with load.client(url, recipes.PROVIDER_KEY) as session:
        await asyncio.gather(*(keep_calling() for _ in range(agent().connections)))


async def run(turns: int) -> None:
    load_core, core = choose_cores()
    os.sched_setaffinity(0, {load_core})
    with TemporaryDirectory(prefix="bench-run-") as folder:
        figures = await measure(turns, Path(folder), load_core, core)
    print("| Figure | Measured | Target | Verdict |\n|---|---|---|---|")
    for name, measured, target in figures:
        print(f"| {name} | {measured:.3g} | {target} | {'met' if measured < target else 'missed'} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="bench/one-run", description=__doc__)
    parser.add_argument("--turns", type=int, default=10_000, help="of the agent workload (default: 10000)")
    if (turns := parser.parse_args().turns) < 1:
        parser.error("--turns must be 1 or more")
    launch(run(turns))
