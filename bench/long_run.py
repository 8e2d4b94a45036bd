"""Measures how soon the console opens a long run, of which each request repeats the whole history."""

import argparse
import asyncio
import os
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import aiohttp
import msgspec
from playwright.sync_api import Page

from bench import load, recipes
from bench.errors import BenchError
from bench.launch import choose_cores, launch
from bench.mock import ANSWER
from bench.server import Server, serve
from bench.workloads import agent, source_files, tool_call
from tests.support.browser import chromium

TARGET_MS = 1000
REPEATS = 5
RESULT_CHARS = 1000
READER = {"name": "reader", "password": "made-up pass phrase"}
ANSWERED = "performance.getEntriesByType('navigation')[0].responseEnd"
PAINTED = "new Promise((done) => requestAnimationFrame(() => setTimeout(() => done(performance.now()))))"


def requests(turns: int, task: str) -> Iterator[bytes]:
    """Each turn reads a new piece of code."""
    request = agent().request
    messages = [request["messages"][0], {"role": "user", "content": task}]
    for number, (path, source) in enumerate(islice(cycle(source_files()), turns)):
        yield msgspec.json.encode(request | {"messages": messages})
        call_id = f"call_{number:024}"
        messages += [
            {"role": "assistant", "content": ANSWER, "tool_calls": [tool_call(call_id, path)]},
            {"role": "tool", "tool_call_id": call_id, "content": source[number % RESULT_CHARS :][:RESULT_CHARS]},
        ]


async def send_run(session: aiohttp.ClientSession, run_id: str, turns: int) -> int:
    """Gives the size of its last request, once that has its row."""
    for body in requests(turns, f"Find out why the tests of {run_id} fail, and fix it."):
        async with session.post("/v1/chat/completions", data=body, headers={"x-correlation-id": run_id}) as reply:
            load.check_reply(reply.status, await reply.read(), None)
    while True:
        async with session.get(f"/api/logs/{reply.headers['x-request-id']}") as row:
            if row.ok:
                return len(body)
        await asyncio.sleep(0.1)


def opened(server: Server, page: Page, path: str, steps: int) -> tuple[float, float, float]:
    """In milliseconds: the server's CPU, the wait for its last byte, and that until the loaded page is painted."""
    page.goto("about:blank")
    before = server.process.cpu_seconds()
    page.goto(path)
    cpu = server.process.cpu_seconds() - before
    painted = page.evaluate(PAINTED)
    if (shown := page.locator(".step").count()) != steps:
        raise BenchError(f"{path} shows {shown} turns, and not {steps}")
    answered = page.evaluate(ANSWERED)
    return cpu * 1000, answered, painted


def measure(server: Server, turns: int) -> None:
    pages = [
        (f"A run of {turns // 2} turns", "/runs/view?id=half", turns // 2, None),
        (f"A run of {turns} turns", "/runs/view?id=whole", turns, TARGET_MS),
        ("Both, side by side", "/runs/compare?a=whole&b=half", turns + turns // 2, None),
    ]
    with TemporaryDirectory(prefix="bench-browser-") as home, chromium(Path(home)) as browser:
        page = browser.new_page(base_url=server.url)
        page.request.post("/login", form=READER)
        print("| Page | Server CPU, ms | Answered, ms | Painted in Chromium, ms | Target, ms | Verdict |")
        print("|---|---|---|---|---|---|")
        for name, path, steps, target in pages:
            rounds = [opened(server, page, path, steps) for _ in range(REPEATS)]
            cpu, answered, painted = map(median, zip(*rounds, strict=True))
            verdict = "" if target is None else "met" if painted < target else "missed"
            print(f"| {name} | {cpu:,.0f} | {answered:,.0f} | {painted:,.0f} | {target or ''} | {verdict} |")


async def run(turns: int) -> None:
    load_core, core = choose_cores()
    os.sched_setaffinity(0, {load_core})
    async with (
        serve(recipes.mock(), load_core) as mock,
        serve(recipes.with_bodies(mock.recipe.port), core) as server,
        load.client(server.url, recipes.ADMIN_KEY) as session,
    ):
        await session.post("/api/members", json=READER | {"role": "auditor"}, raise_for_status=True)
        await send_run(session, "half", turns // 2)
        print(f"The last request has {await send_run(session, 'whole', turns) / 1000:,.0f} KB.\n")
        await asyncio.to_thread(measure, server, turns)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="bench/long-run", description=__doc__)
    parser.add_argument("--turns", type=int, default=500, help="of the run (default: 500)")
    if not 2 <= (turns := parser.parse_args().turns) <= 500:
        parser.error("--turns must be from 2 to 500, which is what one page shows")
    launch(run(turns))
