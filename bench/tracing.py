"""Measures what a call costs with tracing off, with a backend that answers, and with one that never does."""

import argparse
import asyncio
import os
from collections import defaultdict
from contextlib import AsyncExitStack
from dataclasses import replace
from statistics import median, quantiles

from aiohttp import web
from prometheus_client.parser import text_string_to_metric_families

from bench import load, recipes, workloads
from bench.errors import BenchError
from bench.launch import choose_cores, launch
from bench.server import Server, serve

MODES = ("off", "on", "dead")


async def start_backend(stack: AsyncExitStack) -> str:
    async def take(request: web.BaseRequest) -> web.Response:
        if request.path.startswith("/dead"):
            await asyncio.Event().wait()
        await request.release()
        return web.Response()

    runner, port = web.ServerRunner(web.Server(take), shutdown_timeout=0.1), recipes.free_port()
    await runner.setup()
    stack.push_async_callback(runner.cleanup)
    await web.TCPSite(runner, "127.0.0.1", port).start()
    return f"http://127.0.0.1:{port}"


async def count_of(server: Server, name: str) -> float:
    async with load.client(server.url, recipes.ADMIN_KEY) as session, session.get("/metrics") as reply:
        families = text_string_to_metric_families(await reply.text())
    return sum(sample.value for family in families for sample in family.samples if family.name == f"counterfoil_{name}")


async def one_round(server: Server, workload: workloads.Workload, seconds: float) -> tuple[float, list[float]]:
    """CPU for each call under load, its spans included, and the latencies of calls that come one at a time."""
    before = server.process.cpu_seconds()
    calls = len(await server.run(workload, seconds))
    await asyncio.sleep(0.3)  # the last spans wait for company
    return (server.process.cpu_seconds() - before) / calls, await server.run(workload.probe(), seconds)


async def run(rounds: int, seconds: float) -> None:
    load_core, gateway_core = choose_cores()
    os.sched_setaffinity(0, {load_core})
    async with AsyncExitStack() as stack:
        backend = await start_backend(stack)
        mock, servers = await stack.enter_async_context(serve(recipes.mock(), load_core)), {}
        for mode in MODES:
            recipe = recipes.with_bodies(mock.recipe.port)
            env = {} if mode == "off" else {"OTEL_EXPORTER_OTLP_ENDPOINT": f"{backend}/{mode}"}
            servers[mode] = await stack.enter_async_context(serve(replace(recipe, env=recipe.env | env), gateway_core))
        print("| Workload | Tracing | CPU a call, µs | Against off | Median, ms | p99, ms | Peak memory, MB |")
        print("|---|---|---|---|---|---|---|")
        for workload in (workloads.small(), workloads.agent()):
            cpu, latencies = defaultdict(list), defaultdict(list)
            for _ in range(rounds):
                for mode, server in servers.items():
                    per_call, times = await one_round(server, workload, seconds)
                    cpu[mode].append(per_call)
                    latencies[mode] += times
            for mode, server in servers.items():
                ratio = median(this / off for this, off in zip(cpu[mode], cpu["off"], strict=True))
                cuts = quantiles(latencies[mode], n=100)
                print(
                    f"| {workload.name} | {mode} | {median(cpu[mode]) * 1e6:,.0f} | {ratio:.2f} | {cuts[49] * 1e3:.2f} "
                    f"| {cuts[98] * 1e3:.2f} | {server.process.peak_resident_mb():.0f} |"
                )
        sent, dropped = [await count_of(servers["on"], name) for name in ("traces_sent", "traces_dropped")]
        if sent < servers["on"].calls or await count_of(servers["dead"], "traces_sent"):
            raise BenchError("the spans did not go as the modes say")
        print(f"\nThe backend that answers got the spans of {sent:,.0f} calls and requests. Dropped: {dropped:,.0f}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="bench/tracing", description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="of each workload and mode (default: 7)")
    parser.add_argument("--seconds", type=float, default=1, help="of each round (default: 1)")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    launch(run(options.rounds, options.seconds))
