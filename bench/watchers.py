"""Measures how soon a job's event reaches its watchers, and what 500 of them cost the model calls."""

import argparse
import asyncio
import os
import time
from collections import defaultdict
from dataclasses import replace
from statistics import median, quantiles

import aiohttp

from bench import recipes, workloads
from bench.errors import BenchError
from bench.launch import choose_cores, launch
from bench.ledger import verdict
from bench.server import Server, serve

WATCHERS, JOBS = 500, 20
TARGET_MS = 250


async def submit(session: aiohttp.ClientSession) -> dict[str, str]:
    async with session.post("/sandbox/agent/v1/runs", json={"instruction": "Wait.", "model": "any"}) as reply:
        return await reply.json()


async def watch(stream: aiohttp.ClientResponse) -> float:
    """When `done` came."""
    async with stream:
        async for line in stream.content:
            if line == b"event: done\n":
                return time.monotonic()
    raise BenchError("a stream ended without `done`")


async def delays_ms(
    session: aiohttp.ClientSession, job: dict[str, str], watchers: list[asyncio.Task[float]]
) -> list[float]:
    """From before the request that causes the event, so each is more than the event's own delay."""
    asked = time.monotonic()
    async with session.post(f"{job['status_url']}/cancel"):
        return [(came - asked) * 1000 for came in await asyncio.gather(*watchers)]


async def calls(server: Server, seconds: float) -> tuple[float, float]:
    """CPU for each call under load, and the median time of calls that come one at a time."""
    workload, before = workloads.small(), server.process.cpu_seconds()
    count = len(await server.run(workload, seconds))
    cpu = (server.process.cpu_seconds() - before) / count
    return cpu, median(await server.run(workload.probe(), seconds))


async def one_round(
    server: Server, session: aiohttp.ClientSession, jobs: int, seconds: float
) -> tuple[list[float], ...]:
    alone, watching = await calls(server, seconds), []
    for _ in range(jobs):
        job = await submit(session)
        streams = await asyncio.gather(*(session.get(job["events_url"]) for _ in range(WATCHERS // jobs)))
        watching.append((job, [asyncio.create_task(watch(stream)) for stream in streams]))
    watched = await calls(server, seconds)
    delays = [delay for job, watchers in watching for delay in await delays_ms(session, job, watchers)]
    return [watched[0] / alone[0]], [watched[1] / alone[1]], delays


async def run(rounds: int, seconds: float) -> None:
    load_core, gateway_core = choose_cores()
    os.sched_setaffinity(0, {load_core})
    async with serve(recipes.mock(), load_core) as mock:
        recipe = recipes.counterfoil(mock.recipe.port, bodies=False)
        # With no worker, jobs wait until they are cancelled.
        files = {name: f"{text}\n[runs]\nserve_runs_jobs = false" for name, text in recipe.files.items()}
        async with (
            serve(replace(recipe, files=files), gateway_core) as server,
            aiohttp.ClientSession(
                server.url,
                connector=aiohttp.TCPConnector(limit=0),
                headers={"x-api-key": server.key},
                raise_for_status=True,
            ) as session,
        ):
            await one_round(server, session, 1, 2)  # the first job loads the queue
            print(
                "| Jobs watched | CPU a call | Time of a call | Event: median, ms | p99 | Longest |",
                "|---" * 6 + "|",
                sep="\n",
            )
            longest = 0.0
            for jobs in (1, JOBS):
                figures = defaultdict(list)
                for _ in range(rounds):
                    for name, values in zip(
                        ("cpu", "time", "delay"), await one_round(server, session, jobs, seconds), strict=True
                    ):
                        figures[name] += values
                delays, longest = figures["delay"], max(longest, *figures["delay"])
                print(
                    f"| {jobs} | {median(figures['cpu']):.2f} | {median(figures['time']):.2f} | {median(delays):.0f} "
                    f"| {quantiles(delays, n=100)[98]:.0f} | {max(delays):.0f} |"
                )
    print(f"\nCalls are against unwatched ones. Target, events in {TARGET_MS} ms: {verdict(longest < TARGET_MS)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="bench/watchers", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="for one job, and for many (default: 7)")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each measurement of calls (default: 0.5)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    launch(run(options.rounds, options.seconds))
