"""`counterfoil worker`: runs jobs in a process of its own. Their model calls still go through a server."""

import asyncio
import socket
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

from counterfoil.access.cache import REFRESH_SECONDS, AccessCache
from counterfoil.config import Config
from counterfoil.core.errors import ConfigError
from counterfoil.gateway.request_info import parse_address
from counterfoil.runs.dispatcher import Dispatcher
from counterfoil.server.process import Shutdown
from counterfoil.server.resources import Resources
from counterfoil.store.access.nodes import await_nodes, read_nodes
from counterfoil.store.access.settings import read_gateway_url
from counterfoil.store.database import Database

_RECORD_SECONDS = 1  # within which the server has written a call that ended


def work(database: Database, data_dir: Path, config: Config, env: Mapping[str, str], gateway_url: str | None) -> None:
    if gateway_url is None:
        find_gateway(database)
    await_records = partial(await_nodes, database) if database.is_shared else partial(time.sleep, _RECORD_SECONDS)
    resources = Resources.open(database, data_dir, config, env, await_records)
    with closing(database), closing(resources.tracing):
        # After a change, wait for the server's cache to refresh, since the server checks a trial's key.
        context = replace(resources.context, on_change=partial(time.sleep, 2 * REFRESH_SECONDS))
        resources = replace(resources, context=context)
        worker = resources.worker_context(config, env, lambda: gateway_url or find_gateway(database))
        worker.harbor.check_installed()
        dispatcher = Dispatcher(worker, is_worker=True)
        dispatcher.open_queue()
        dispatcher.start()
        with closing(dispatcher):
            greeting = f"Counterfoil is working on the jobs of {database.location}, for {worker.gateway_url()}"
            asyncio.run(_until_signal(resources.access_cache, greeting))


async def _until_signal(access_cache: AccessCache, greeting: str) -> None:
    refreshing = asyncio.create_task(access_cache.refresh_forever())
    await Shutdown().greet_and_wait(greeting)
    refreshing.cancel()


def find_gateway(database: Database) -> str:
    """Return the URL for a trial's calls: a live node on this machine, else a remote one, else the last to start."""
    with database.read() as connection:
        live, last = [node for node in read_nodes(connection) if node.is_alive], read_gateway_url(connection)
    if last is None:
        raise ConfigError("No server has used this database. Start `counterfoil serve` first.")
    live.sort(key=lambda node: node.seen_us, reverse=True)
    here = [node.local_url for node in live if node.host == socket.gethostname()]
    return next(iter(here or [node.url for node in live if _is_remote(node.url)]), last)


def _is_remote(url: str) -> bool:
    address = parse_address(urlsplit(url).hostname)
    return address is None or not (address.is_loopback or address.is_unspecified)
