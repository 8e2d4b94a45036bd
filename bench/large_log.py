"""Measures queries, the console's pages, an export and a sweep on a large SQLite log."""

import argparse
import asyncio
import os
import shutil
import sys
import time
from collections.abc import AsyncIterator, Awaitable
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from statistics import median, quantiles
from tempfile import TemporaryDirectory

import aiohttp

from bench import history, load, recipes
from bench.console_pages import time_pages
from bench.errors import BenchError
from bench.launch import choose_cores, launch
from bench.server import Server, serve
from bench.workloads import small

PAGE_MS, SEARCH_MS, USAGE_MS = 50, 300, 300
REPEATS = 7
RETENTIONS = ("log_retention_days", "usage_retention_days")


def queries() -> list[tuple[str, str, int | None]]:
    """Each with its target in milliseconds, if it has one."""
    month_ago, week_ago = (f"{datetime.now(UTC) - timedelta(days):%Y-%m-%dT%H:%M:%S}" for days in (29.5, 7))
    by_run = f"/api/logs/usage-stats?start_date={month_ago}&group_by=run"
    pages = {
        "no filter": "",
        "a model": "model=model-3",
        "a key's errors in a week": f"api_key=key-7&status_code_from=500&start_date={week_ago}",
        "a member and a path, page 50": "user=member-2&endpoint=/v1/chat&page=50",
        "a filter that matches nothing": "provider=provider-1&status_code=404",
        "a run": "correlation_id=run-7",
        "a word in the bodies": "content=ticket999980",
    }
    return [
        *((f"Page: {name}", f"/api/logs?{query}", PAGE_MS) for name, query in pages.items()),
        ("Page: `search` for a word", "/api/logs?search=ticket999980", SEARCH_MS),
        ("Page: `search` for a request id", f"/api/logs?search={5123:026}", SEARCH_MS),
        ("Page: `search` for a run's id", "/api/logs?search=run-7123", SEARCH_MS),
        ("Page: `search` for a part of every run's id", "/api/logs?search=run-", SEARCH_MS),
        ("Page: `search` for a part of most request ids", "/api/logs?search=7", SEARCH_MS),
        ("Usage: 30 days", f"/api/logs/usage-stats?start_date={month_ago}", USAGE_MS),
        ("Usage: 30 days of a tag", f"/api/logs/usage-stats?start_date={month_ago}&tag=team-1", USAGE_MS),
        ("Usage: 30 days, also by member", f"/api/logs/usage-stats?start_date={month_ago}&group_by=member", None),
        ("Usage: 30 days, also by run", by_run, USAGE_MS),
        ("Usage: 30 days of a member, also by run", f"{by_run}&user=member-2", USAGE_MS),
        ("Usage: 30 days of a key, also by run", f"{by_run}&api_key=key-7", USAGE_MS),
    ]


async def ask(session: aiohttp.ClientSession, method: str, path: str, **options: object) -> float:
    """Milliseconds to the end of the reply."""
    started = time.perf_counter()
    async with session.request(method, path, timeout=aiohttp.ClientTimeout(), **options) as reply:
        if not reply.ok:
            raise BenchError(f"{method} {path} gave {reply.status}: {await reply.text()}")
        async for _ in reply.content.iter_any():
            pass
    return (time.perf_counter() - started) * 1000


async def time_queries(server: Server, session: aiohttp.ClientSession) -> AsyncIterator[str]:
    async def timed(path: str) -> tuple[float, float]:
        cpu_before = server.process.cpu_seconds()
        return await ask(session, "GET", path), 1000 * (server.process.cpu_seconds() - cpu_before)

    yield "| Query | Median, ms | Its CPU, ms | Target, ms | Verdict |\n|---|---|---|---|---|"
    for name, path, target in queries():
        took, cpu = map(median, zip(*[await timed(path) for _ in range(REPEATS if target else 1)], strict=True))
        verdict = "" if target is None else "met" if took < target else "missed"
        yield f"| {name} | {took:,.0f} | {cpu:,.0f} | {target or ''} | {verdict} |"


async def calls_during(name: str, work: Awaitable[object], server: Server, session: aiohttp.ClientSession) -> str:
    started, task = time.monotonic(), asyncio.ensure_future(work)
    latencies, lags = [], []
    while not task.done():
        latencies += await load.send(server.url, server.key, small().probe(), 0.3)
        lags.append(await row_lag(session))
        await asyncio.sleep(0.5)
    await task
    cuts = [1000 * cut for cut in quantiles(latencies, n=100, method="inclusive")]
    figures = f"{cuts[49]:.1f} | {cuts[98]:.1f} | {1000 * max(latencies):.0f} | {max(lags):.2f}"
    return f"| {name} | {time.monotonic() - started:.0f} | {figures} |"


async def row_lag(session: aiohttp.ClientSession) -> float:
    """Seconds from a call's reply to its row."""
    async with session.post("/v1/chat/completions", data=next(small().bodies())) as reply:
        path, started = f"/api/logs/{reply.headers['x-request-id']}", time.monotonic()
    while True:
        async with session.get(path) as row:
            if row.ok:
                return time.monotonic() - started
        await asyncio.sleep(0.05)


async def sweep_half(session: aiohttp.ClientSession, data_dir: Path) -> None:
    """The server sweeps by itself once the retention changes. Giving the space back is its last step."""
    database = data_dir / "counterfoil.db"
    before = database.stat().st_size
    await ask(session, "PUT", "/api/config/server/logging?confirm=true", json=dict.fromkeys(RETENTIONS, 15))
    while database.stat().st_size > 0.75 * before:
        await asyncio.sleep(0.2)
    await ask(session, "POST", "/api/logs/sweep")


def prepare(data_dir: Path, rows: int, kept: Path | None) -> None:
    """A kept log is copied, since a server changes what it runs on."""
    if not (original := kept or data_dir).exists():
        print(f"Writing {rows:,} rows...", file=sys.stderr)
        history.fill(original, rows)
        print(f"{rows:,} rows take {(original / 'counterfoil.db').stat().st_size / 1e6:,.0f} MB.\n")
    elif not (original / "counterfoil.db").is_file():
        raise BenchError(f"{original} holds no counterfoil.db. Name a folder that does, or one that does not exist")
    if kept:
        shutil.copytree(kept, data_dir)
    history.summarize_all(data_dir)
    history.admit_member(data_dir)


def recipe_for(mock: Server, data_dir: Path, *, may_sweep: bool) -> recipes.Recipe:
    recipe = recipes.counterfoil(mock.recipe.port, bodies=False)
    config = recipe.files["counterfoil.toml"]
    if not may_sweep:  # a kept log grows older than the default retention
        config = config.replace("[logging]", "[logging]\nlog_retention_days = 0")
    return replace(recipe, command=[*recipe.command, "--data-dir", str(data_dir)], files={"counterfoil.toml": config})


async def run(rows: int, kept: Path | None) -> None:
    load_core, gateway_core = choose_cores()
    os.sched_setaffinity(0, {load_core})
    with TemporaryDirectory(prefix="bench-log-") as folder:
        prepare(data_dir := Path(folder, "data"), rows, kept)
        async with (
            serve(recipes.mock(), load_core) as mock,
            serve(recipe_for(mock, data_dir, may_sweep=not kept), gateway_core) as server,
            load.client(server.url, recipes.ADMIN_KEY) as session,
        ):
            for table in (time_queries(server, session), time_pages(server, session)):
                async for line in table:
                    print(line, flush=True)
                print()
            if kept:
                return
            print("| Calls during | Took, s | p50, ms | p99, ms | Slowest, ms | Longest wait for a row, s |")
            print("|---|---|---|---|---|---|")
            print(await calls_during("Nothing else", asyncio.sleep(rows / 50_000 + 1), server, session))
            print(await calls_during("An export", ask(session, "GET", "/api/logs/export"), server, session))
            print(await calls_during("A sweep of half", sweep_half(session, data_dir), server, session))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="bench/large-log", description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="how many calls the log holds (default: 1000000)")
    parser.add_argument(
        "--data-dir",
        type=Path,
        help="time only queries and pages, on a copy of the log in this folder. If it is missing, it is written first",
    )
    if (options := parser.parse_args()).rows < 10_000:
        parser.error("--rows must be 10000 or more")
    launch(run(options.rows, options.data_dir))
