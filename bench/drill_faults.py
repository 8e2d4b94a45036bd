"""The drill's faults, in order, each with what its callers must see if it takes effect."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import NamedTuple

from bench.cluster import SILENCE_SECONDS, Cluster
from bench.traffic import BROKEN, UNREACHABLE


class Fault(NamedTuple):
    name: str
    happen: Callable[[Cluster], Awaitable[None]]
    signs: set[str]
    stops_database: bool = False


async def kill_one(cluster: Cluster) -> None:
    async with cluster.killed(0):
        await asyncio.sleep(2)


async def restart_database(cluster: Cluster) -> None:
    """A node dies meanwhile, with answered calls that only its journal knows of."""
    async with cluster.database_down():
        await asyncio.sleep(6)
        await cluster.nodes[1].kill()
        await asyncio.sleep(2)
    await cluster.nodes[1].start()


async def fill_disk(cluster: Cluster) -> None:
    async with cluster.disk_full():
        await asyncio.sleep(8)


async def stall_provider(cluster: Cluster) -> None:
    async with cluster.provider_stalled():
        await asyncio.sleep(SILENCE_SECONDS + 3)


async def kill_two(cluster: Cluster) -> None:
    async with cluster.killed(1, 2):
        await asyncio.sleep(2)


FAULTS = (
    Fault("kill -9 of a node", kill_one, {BROKEN, UNREACHABLE}),
    Fault("PostgreSQL down, and a kill -9", restart_database, {"budget_check_unavailable", UNREACHABLE}, True),
    Fault("A full disk", fill_disk, {"cannot_record"}),
    Fault("A stalled provider", stall_provider, {"provider_timeout"}),
    Fault("kill -9 of two nodes", kill_two, {BROKEN, UNREACHABLE}),
)
