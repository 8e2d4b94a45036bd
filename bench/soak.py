"""Keeps one gateway under a light, mixed load, and judges whether its memory, open files and threads stay flat."""

import argparse
import asyncio
import itertools
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import AsyncExitStack
from statistics import median
from typing import NamedTuple

import psutil

from bench import traffic
from bench.errors import BenchError
from bench.full_gateway import WIDE_LIMITS, ask, everything_on, new_key, rows_of
from bench.launch import choose_cores, launch
from bench.provider import providing
from bench.server import Server, serve
from bench.traffic import ANSWERED, HUNG_UP, Call, Lane

SAMPLES = 240
PARTS = 6  # of the run
WARM_PARTS = 2
# By then the mix has overfilled the caches of runs, of earlier turns and of masked text. They can grow no further.
CALLS_TO_FILL_CACHES = 7000
WORDS_A_TURN = 3000
CHUNKS = 10


class Sample(NamedTuple):
    memory_mb: float
    files: float
    threads: float


TITLES = "Memory, MB", "Open files", "Threads"
ALLOWED_GROWTH = Sample(memory_mb=3, files=4, threads=2)  # pools of connections and threads grow with the worst burst


async def mix(url: str, rate: float) -> dict[Lane, set[str]]:
    """Each lane, and the ways in which its calls must end."""
    wide = await new_key(url, "wide", **WIDE_LIMITS)
    spent, slow = await new_key(url, "spent", budget_usd=1e-6), await new_key(url, "slow", rate_limit_rpm=2)
    mistakes = traffic.in_turn(traffic.small_calls("", model="unknown"), itertools.repeat(Call(b'{"model":')))
    return {
        Lane("small calls", wide, traffic.small_calls(""), 0.40 * rate): {ANSWERED},
        Lane("agent turns", wide, traffic.agent_turns("", WORDS_A_TURN), 0.15 * rate): {ANSWERED},
        Lane("streams", wide, traffic.streams("", CHUNKS), 0.10 * rate): {ANSWERED},
        Lane("hang-ups", wide, traffic.streams("", CHUNKS, hangs_up=True), 0.10 * rate): {HUNG_UP},
        Lane("SDK batches", wide, traffic.batches(), 0.05 * rate): {ANSWERED},
        Lane("mistakes", wide, mistakes, 0.10 * rate): {"model_not_found", "invalid_json"},
        Lane("over a cap", spent, traffic.small_calls(""), 0.05 * rate): {"budget_exceeded"},
        Lane("over a rate", slow, traffic.small_calls(""), 0.05 * rate): {ANSWERED, "rate_limit_exceeded"},
    }


async def watch(server: Server, seconds: float) -> Sample:
    """The median of each figure over one part of the run."""
    process, samples, began = psutil.Process(server.process.pid), [], time.monotonic()
    for number in range(1, SAMPLES // PARTS + 1):
        await asyncio.sleep(began + number * seconds * PARTS / SAMPLES - time.monotonic())
        samples.append(Sample(server.process.resident_mb(), process.num_fds(), process.num_threads()))
        await ask(server.url, "/api/logs")  # as an open console would
    return Sample(*map(median, zip(*samples, strict=True)))


def growing(parts: Sequence[Sample]) -> list[str]:
    """A full cache stays as it is, and a leak goes on: the last part is held against the first warm one."""
    figures = zip(TITLES, parts[WARM_PARTS], parts[-1], ALLOWED_GROWTH, strict=True)
    return [title for title, first, last, allowed in figures if last - first > allowed]


async def run(minutes: float, rate: float) -> None:
    async with AsyncExitStack() as stack:
        provider = await stack.enter_async_context(providing(chunk_seconds=0.05))
        server = await stack.enter_async_context(serve(await everything_on(stack, provider.port), choose_cores()[1]))
        lanes, parts, calls = await mix(server.url, rate), [], []
        cpu_before = server.process.cpu_seconds()
        print("| Until minute | Calls so far |", " | ".join(TITLES), "|\n" + "|---" * 5 + "|")
        async with traffic.calling(server.url) as load:
            for lane in lanes:
                load.start(lane)
            for number in range(1, PARTS + 1):
                parts.append(await watch(server, 60 * minutes / PARTS))
                calls.append(len(load.outcomes))
                print(f"| {number * minutes / PARTS:.1f} | {calls[-1]:,} |", end=" ")
                print("{:.1f} | {:.0f} | {:.0f} |".format(*parts[-1]), flush=True)
        print(f"\nThe gateway took {(server.process.cpu_seconds() - cpu_before) / (60 * minutes):.0%} of a core.")
        rows = await rows_of(server.url, load.outcomes)
    print(f"Of {rows.total():,} answered calls and records, {rows[1]:,} have one row.")
    for lane, expected in lanes.items():
        results = Counter(outcome.result for outcome in load.outcomes if outcome.lane == lane.name)
        if set(results) != expected:
            raise BenchError(f"`{lane.name}` should end as {sorted(expected)}, but ended as {dict(results)}")
    if rows[1] != rows.total():
        raise BenchError("not every answered call has one row")
    if calls[WARM_PARTS - 1] < CALLS_TO_FILL_CACHES:
        raise BenchError(f"no verdict: the caches fill in {CALLS_TO_FILL_CACHES:,} calls. Raise --minutes or --rate")
    if grown := growing(parts):
        sys.exit(f"Not flat: {'; '.join(grown)}.")
    print("Memory, open files and threads are flat.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="bench/soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=20, help="the first third is warm-up (default: 20)")
    parser.add_argument("--rate", type=float, default=18, help="calls a second (default: 18)")
    options = parser.parse_args()
    if min(options.minutes, options.rate) <= 0:
        parser.error("--minutes and --rate must be above 0")
    launch(run(options.minutes, options.rate))
