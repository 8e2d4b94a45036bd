"""`counterfoil worker`: runs jobs beside a server, which still carries their model calls."""

import asyncio
import time
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from counterfoil.access.keyring import REFRESH_SECONDS, Keyring
from counterfoil.config import Config
from counterfoil.errors import ConfigError
from counterfoil.runs.dispatcher import Dispatcher
from counterfoil.server.install import Install
from counterfoil.server.listener import greet_and_await_signal
from counterfoil.store.database import Database
from counterfoil.store.settings import read_gateway_url

_RECORD_SECONDS = 1  # within which the server has written a call that ended


def work(database: Database, data_dir: Path, config: Config, env: Mapping[str, str], gateway_url: str | None) -> None:
    if gateway_url is None:
        _last_gateway(database)
    install = Install.open(database, data_dir, config, env, partial(time.sleep, _RECORD_SECONDS))
    with closing(database), closing(install.tracing):
        # It is the server that has to learn of a trial's key.
        desk = replace(install.desk, on_change=partial(time.sleep, 2 * REFRESH_SECONDS))
        shop = replace(install, desk=desk).workshop(config, env, lambda: gateway_url or _last_gateway(database))
        shop.harbor.check_installed()
        dispatcher = Dispatcher(shop, is_worker=True)
        dispatcher.open_queue()
        dispatcher.start()
        with closing(dispatcher):
            greeting = f"Counterfoil is working on the jobs of {database.location}, for {shop.gateway_url()}"
            asyncio.run(_until_signal(install.keyring, greeting))


async def _until_signal(keyring: Keyring, greeting: str) -> None:
    refreshing = asyncio.create_task(keyring.keep_fresh())
    await greet_and_await_signal(greeting)
    refreshing.cancel()


def _last_gateway(database: Database) -> str:
    with database.read() as connection:
        if url := read_gateway_url(connection):
            return url
    raise ConfigError("No server has used this database. Start `counterfoil serve` first.")
