"""A gateway with everything on, and what its admin asks of it."""

import asyncio
import re
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Any

from bench import load, recipes
from bench.errors import BenchError
from bench.server import DRAIN_TIMEOUT
from bench.tracing import start_backend
from bench.traffic import Outcome

# Checked on every call, and never reached.
WIDE_LIMITS = recipes.LIMITS | {"run_budget_usd": 100}


async def everything_on(stack: AsyncExitStack, provider_port: int, database_url: str | None = None) -> recipes.Recipe:
    """Bodies and tracing. The ledger is always on, and limits come with each key."""
    recipe = recipes.everything(provider_port)
    env = recipe.env | {"OTEL_EXPORTER_OTLP_ENDPOINT": await start_backend(stack)}
    if database_url:
        env |= {"COUNTERFOIL_DATABASE_URL": database_url, "COUNTERFOIL_SECRET": "made-up-bench-secret-" + "5e1d" * 8}
    return replace(recipe, env=env, has_api=False)


async def ask(url: str, path: str, body: dict[str, object] | None = None) -> Any:
    async with (
        load.client(url, recipes.ADMIN_KEY) as session,
        session.request("POST" if body else "GET", path, json=body) as reply,
    ):
        if not reply.ok:
            raise BenchError(f"{path} gave {reply.status}: {await reply.text()}")
        return await reply.json()


async def new_key(url: str, name: str, **fields: object) -> str:
    return (await ask(url, "/api/api-keys", {"name": name, **fields}))["key"]


async def rows_of(url: str, outcomes: Iterable[Outcome]) -> Counter[int]:
    """How many of the answered calls and records have no row of a success, one, two, and so on."""
    rows = {request_id: 0 for outcome in outcomes for request_id in outcome.ids}
    last_ids, deadline = {"endpoint": 0, "sdk": 0}, time.monotonic() + DRAIN_TIMEOUT
    while True:
        for log_type in last_ids:
            query = f"/api/logs?log_type={log_type}&outcome=success&limit=200"
            while page := (await ask(url, f"{query}&after_id={last_ids[log_type]}"))["items"]:
                last_ids[log_type] = page[-1]["id"]
                for row in page:
                    name = re.sub(r"^sdk-\d+-", "", row["request_id"])
                    if name in rows:
                        rows[name] += 1
        if all(rows.values()) or time.monotonic() > deadline:
            return Counter(rows.values())
        await asyncio.sleep(1)
