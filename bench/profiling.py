"""Samples a gateway's stacks with py-spy while it is under load."""

import asyncio
import math
import sys
from pathlib import Path

from bench.errors import BenchError
from bench.measure import WARM_UP_SHARE, Plan
from bench.recipes import Recipe
from bench.server import serve
from bench.tools import PY_SPY


async def profile(recipe: Recipe, plan: Plan, output: Path) -> None:
    """Profiles the plan's first workload for as long as its rounds would take."""
    workload = plan.workloads[0]
    seconds = math.ceil(plan.seconds * plan.rounds)
    style = "flamegraph" if output.suffix == ".svg" else "raw"
    record = [PY_SPY.command(), "record", "--output", str(output)]
    record += f"--format {style} --duration {seconds} --rate 200 --nonblocking --threads --subprocesses".split()
    async with serve(recipe, plan.gateway_core) as server:
        await server.run(workload, plan.seconds * WARM_UP_SHARE)
        record += ["--pid", str(server.process.pid)]
        spy = await asyncio.create_subprocess_exec(*record, env={}, stdout=sys.stderr)
        try:
            await server.run(workload, seconds)
        finally:
            status = await spy.wait()
    if status != 0:
        raise BenchError("py-spy failed. It needs permission to read another process: root, or CAP_SYS_PTRACE")
