"""Three nodes on one PostgreSQL, and the faults that the drill brings on them."""

import asyncio
import errno
import os
import shutil
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import dedent

from bench.errors import BenchError
from bench.full_gateway import everything_on
from bench.launch import choose_cores
from bench.provider import Provider, providing
from bench.recipes import Recipe
from bench.server import serve
from tests.support.postgres import Postgres

SILENCE_SECONDS = 4
SMALL_DISK_BYTES = 64 << 20  # at most


class Node:
    """Its port and its data folder outlast its processes."""

    def __init__(self, recipe: Recipe, data: Path, core: int) -> None:
        timeouts = f"\n[timeouts]\nsilence_seconds = {SILENCE_SECONDS}\nbudget_wait_seconds = 2"
        files = {name: dedent(text) + timeouts for name, text in recipe.files.items()}
        self.recipe = replace(recipe, files=files, command=[*recipe.command, "--data-dir", str(data)])
        self.url = recipe.url
        self.data = data
        self.output = ""
        self._core = core
        self._running = AsyncExitStack()

    async def start(self) -> None:
        self._process = (await self._running.enter_async_context(serve(self.recipe, self._core))).process
        self._running.callback(self._keep_output)

    async def stop(self) -> None:
        await self._running.aclose()

    async def kill(self) -> None:
        if not self._process.running:
            raise BenchError(f"a node died by itself:\n{self._process.last_output()}")
        os.kill(self._process.pid, signal.SIGKILL)
        while self._process.running:
            await asyncio.sleep(0.01)
        await self.stop()

    def _keep_output(self) -> None:
        self.output += self._process.last_output()


@dataclass(frozen=True)
class Cluster:
    nodes: list[Node]  # the last has the small disk
    postgres: Postgres
    database_url: str
    provider: Provider

    @asynccontextmanager
    async def killed(self, *numbers: int) -> AsyncIterator[None]:
        await asyncio.gather(*(self.nodes[number].kill() for number in numbers))
        yield
        await asyncio.gather(*(self.nodes[number].start() for number in numbers))

    @asynccontextmanager
    async def database_down(self) -> AsyncIterator[None]:
        await asyncio.to_thread(self.postgres.stop, "immediate")  # as in a crash
        try:
            yield
        finally:
            await asyncio.to_thread(self.postgres.start)

    @asynccontextmanager
    async def disk_full(self) -> AsyncIterator[None]:
        ballast = self.nodes[-1].data.with_name("ballast")
        filling = asyncio.create_task(_keep_full(ballast))
        try:
            yield
        finally:
            filling.cancel()
            ballast.unlink()

    @asynccontextmanager
    async def provider_stalled(self) -> AsyncIterator[None]:
        self.provider.is_answering.clear()
        try:
            yield
        finally:
            self.provider.is_answering.set()


async def _keep_full(ballast: Path) -> None:
    """The node frees room as it drains its journal, and that is taken too."""
    with ballast.open("wb", buffering=0) as file:
        while True:
            try:
                file.write(bytes(1 << 20))
            except OSError as error:
                if error.errno != errno.ENOSPC:
                    raise
                await asyncio.sleep(0.02)


@asynccontextmanager
async def cluster_on(small_disk: Path) -> AsyncIterator[Cluster]:
    if not small_disk.is_mount() or shutil.disk_usage(small_disk).total > SMALL_DISK_BYTES:
        raise BenchError("there is no small disk to fill. Start the drill with bench/drill, which mounts one")
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory(prefix="bench-drill-")))
        postgres = stack.enter_context(Postgres())
        url, provider = postgres.new_database(), await stack.enter_async_context(providing(chunk_seconds=0.1))
        places = zip((folder / "first", folder / "second", small_disk / "third"), 2 * choose_cores(), strict=False)
        nodes = [Node(await everything_on(stack, provider.port, url), data, core) for data, core in places]
        for node in nodes:
            stack.push_async_callback(node.stop)
        await asyncio.gather(*(node.start() for node in nodes))
        yield Cluster(nodes, postgres, url, provider)
