"""Measures what the ledger costs a call, and how appending, proving and verifying grow with its size."""

import argparse
import os
import random
import subprocess
import sys
import time
import timeit
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

from bench import history, recipes
from bench.errors import BenchError
from bench.launch import choose_cores, launch
from bench.server import Server, serve
from bench.tools import ROOT
from bench.workloads import small
from counterfoil.ledger.merkle import inclusion_path
from counterfoil.store.database import open_database
from counterfoil.store.ledger.tree import proof
from counterfoil.store.logs.append import append

MAX_ADDED_CPU = 0.15
MAX_SECONDS_PER_MILLION = 60
SAMPLES = 200


async def added_cpu(rounds: int, seconds: float, load_core: int, gateway_core: int) -> str:
    async with serve(recipes.mock(), load_core) as mock:
        whole, control = (recipes.counterfoil(mock.recipe.port, bodies=False) for _ in range(2))
        command = [sys.executable, "-m", "bench.no_ledger", *control.command[1:]]
        control = replace(control, command=command, env=control.env | {"PYTHONPATH": str(ROOT)})
        async with serve(whole, gateway_core) as first, serve(control, gateway_core) as second:
            cpu = partial(cpu_per_call, seconds=seconds)
            pairs = [(await cpu(first), await cpu(second)) for _ in range(rounds + 1)][1:]
    # The machine's speed drifts, so each round is compared with its neighbour.
    low, added, high = quantiles([ours / other - 1 for ours, other in pairs], method="inclusive")
    with_it, without = (1e6 * median(each) for each in zip(*pairs, strict=True))
    return (
        f"A small call takes {with_it:,.0f} µs with the ledger and {without:,.0f} µs without. Round by round it adds "
        f"{added:+.1%} (quartiles {low:+.1%} and {high:+.1%}). "
        f"Target, under {MAX_ADDED_CPU:.0%}: {verdict(added < MAX_ADDED_CPU)}."
    )


async def cpu_per_call(server: Server, seconds: float) -> float:
    before = server.process.cpu_seconds()
    calls = len(await server.run(small(), seconds))
    return (server.process.cpu_seconds() - before) / calls


def figures_at(records: int) -> dict[str, float]:
    with TemporaryDirectory(prefix="bench-ledger-") as name:
        folder = Path(name)
        print(f"Writing {records:,} records...", file=sys.stderr)
        history.fill(folder / "data", records)
        figures = run_command(folder, "Verify the database", "verify")
        figures |= run_command(folder, "Export a bundle of it all", "export", "--bodies", "--out", "all.bundle")
        figures |= run_command(folder, "Verify the bundle", "verify", "all.bundle")
        database, dice = open_database(folder / "data", None, create=False), random.Random(1)
        calls = history.calls(range(records, records + SAMPLES), records)
        with database.write() as connection:
            figures["Append one record, ms"] = median_ms(lambda: append(connection, [next(calls)]))
            figures["Prove one record, ms"] = median_ms(
                lambda: proof(connection, inclusion_path(dice.randrange(records), records))
            )
        database.close()
    return figures


def run_command(folder: Path, name: str, *arguments: str) -> dict[str, float]:
    command, started = [sys.executable, "-m", "bench.peak_memory", *arguments], time.monotonic()
    env = {"HOME": str(folder), "COUNTERFOIL_DATA_DIR": "data", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        raise BenchError(f"{name} failed: {done.stdout}{done.stderr}")
    return {f"{name}, s": time.monotonic() - started, f"{name}, peak MB": float(done.stdout.split()[-1])}


def median_ms(work: Callable[[], object]) -> float:
    return 1000 * median(timeit.repeat(work, repeat=SAMPLES, number=1))


def verdict(met: bool) -> str:
    return "met" if met else "missed"


async def run(records: int, rounds: int, seconds: float) -> None:
    load_core, gateway_core = choose_cores()
    os.sched_setaffinity(0, {load_core})
    print(await added_cpu(rounds, seconds, load_core, gateway_core), end="\n\n", flush=True)
    few, many = figures_at(records // 100), figures_at(records)
    print(f"| Figure | {records // 100:,} records | {records:,} records | Ratio |\n|---|---|---|---|")
    for name in few:
        print(f"| {name} | {few[name]:,.1f} | {many[name]:,.1f} | {many[name] / few[name]:.1f} |")
    if records >= 10**6:
        slowest = max(many["Verify the database, s"], many["Verify the bundle, s"]) * 10**6 / records
        met = slowest < MAX_SECONDS_PER_MILLION
        print(f"\nTarget, a million verified in under {MAX_SECONDS_PER_MILLION} s: {verdict(met)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="bench/ledger", description=__doc__)
    parser.add_argument("--records", type=int, default=1_000_000, help="of the large ledger (default: 1000000)")
    parser.add_argument("--rounds", type=int, default=25, help="of calls with and without it (default: 25)")
    parser.add_argument("--seconds", type=float, default=1, help="of calls in each round (default: 1)")
    options = parser.parse_args()
    if options.records < 1000 or options.rounds < 2:
        parser.error("--records must be 1000 or more, and --rounds 2 or more")
    launch(run(options.records, options.rounds, options.seconds))
