"""Measures how many SDK records a server takes in on one core, beside model calls in the same run."""

import argparse
import asyncio
import itertools
import os
import secrets
import time
from collections.abc import Iterator
from statistics import median
from uuid import uuid4

import aiohttp
import msgspec

from bench import load, recipes
from bench.errors import BenchError
from bench.launch import choose_cores, launch
from bench.ledger import cpu_per_call, verdict
from bench.server import Server, serve

TARGET_PER_SECOND = 3000
SHAPES = ((8, 10), (1, 10), (32, 10), (1, 100))  # clients, and records in a batch. The target is for the first


def batches(size: int) -> Iterator[bytes]:
    client_id, numbers = uuid4().hex, itertools.count(1)
    while True:
        yield msgspec.json.encode([record(client_id, next(numbers)) for _ in range(size)])


def record(client_id: str, client_seq: int) -> dict[str, object]:
    usage = {"prompt_tokens": 100, "completion_tokens": 37, "total_tokens": 137}
    return {
        "event_id": uuid4(),
        "client_id": client_id,
        "client_seq": client_seq,
        "event_type": "interaction",
        "commitment_alg": "hmac-sha256",
        "prompt_hash": secrets.token_hex(32),
        "response_hash": secrets.token_hex(32),
        "token_count": 137,
        "policy_tag": "hipaa",
        "pii_signals": [],
        "event_metadata": {"id": f"chatcmpl-{secrets.token_hex(12)}", "model": "gpt-4o-mini", "usage": usage},
    }


async def deliver(session: aiohttp.ClientSession, size: int, deadline: float) -> int:
    accepted = 0
    for body in batches(size):
        async with session.post("/v1/logs/batch", data=body) as reply:
            if reply.status != 202 or (await reply.read()).count(b'"accepted"') != size:
                raise BenchError(f"a batch got status {reply.status}: {await reply.text()}")
        accepted += size
        if time.monotonic() >= deadline:
            break
    return accepted


async def one_round(server: Server, clients: int, size: int, seconds: float) -> tuple[int, float, float]:
    """Records, records a second, and CPU for each."""
    cpu_before, started = server.process.cpu_seconds(), time.monotonic()
    async with load.client(server.url, server.key) as session:
        records = sum(await asyncio.gather(*(deliver(session, size, started + seconds) for _ in range(clients))))
    return records, records / (time.monotonic() - started), (server.process.cpu_seconds() - cpu_before) / records


async def run(rounds: int, seconds: float) -> None:
    load_core, gateway_core = choose_cores()
    os.sched_setaffinity(0, {load_core})
    async with (
        serve(recipes.mock(), load_core) as mock,
        serve(recipes.counterfoil(mock.recipe.port, bodies=False), gateway_core) as server,
    ):
        results, calls = {shape: [] for shape in SHAPES}, []
        for _ in range(rounds):
            calls.append(await cpu_per_call(server, seconds))
            for shape in SHAPES:
                results[shape].append(await one_round(server, *shape, seconds))
        async with load.client(server.url, server.key) as session, session.get("/v1/verify") as reply:
            chain = await reply.json()
    if not chain["ok"] or chain["count"] != sum(records for each in results.values() for records, _, _ in each):
        raise BenchError(f"the chain does not hold what was sent: {chain}")
    print("| Clients | Batch | Records a second | CPU a record, µs | Of a small model call |\n|---|---|---|---|---|")
    for (clients, size), each in results.items():
        _, rate, cpu = map(median, zip(*each, strict=True))
        print(f"| {clients} | {size} | {rate:,.0f} | {cpu * 1e6:,.0f} | {cpu / median(calls):.2f} |")
    met = median(rate for _, rate, _ in results[SHAPES[0]]) >= TARGET_PER_SECOND
    print(f"\nAll {chain['count']:,} are one chain. Target, {TARGET_PER_SECOND:,} a second: {verdict(met)}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="bench/ingest", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of each shape (default: 5)")
    parser.add_argument("--seconds", type=float, default=2, help="of each round (default: 2)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    launch(run(options.rounds, options.seconds))
