"""`counterfoil serve`, from the first check to the last drain."""

import asyncio
import gc
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import uvloop

from counterfoil.access.keyring import Keyring
from counterfoil.api.app import build_api
from counterfoil.api.context import Backend
from counterfoil.config import Config
from counterfoil.config.providers import key_from
from counterfoil.errors import ConfigError
from counterfoil.gateway.http_upstream import HttpUpstream
from counterfoil.gateway.pipeline import Pipeline
from counterfoil.records.gate import Gate
from counterfoil.server.front import Front
from counterfoil.server.listener import listen, refuse_loops, serve_until_signal, url_of
from counterfoil.server.output import start_logging
from counterfoil.server.welcome import welcome
from counterfoil.services.keys import KeyService
from counterfoil.store.database import Database, open_database
from counterfoil.store.journal import Journal
from counterfoil.store.stored_objects import find_owners
from counterfoil.store.writer import Writer


@dataclass(frozen=True)
class Options:
    config: Config
    data_dir: Path
    database_url: str | None
    host: str
    port: int
    env: Mapping[str, str]


def serve(options: Options) -> None:
    start_logging()
    with ExitStack() as stack:
        listener = stack.enter_context(listen(options.host, options.port))
        refuse_loops(options.config, listener)
        try:
            options.data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            database = open_database(options.data_dir, options.database_url, create=True)
            journal = Journal(options.data_dir / "journal")
        except OSError as error:
            raise ConfigError(f"{options.data_dir}: cannot be the data folder: {error.strerror}") from None
        stack.callback(database.close)
        writer = Writer(journal, database)
        gc.freeze()  # what is loaded by now stays for good, and need not be scanned again
        gc.enable()
        writer.start()
        stack.callback(writer.stop)
        uvloop.run(_run(options, listener, database, journal, writer))


async def _run(options: Options, listener: socket.socket, database: Database, journal: Journal, writer: Writer) -> None:
    config = options.config
    admin_key = key_from(options.env, "COUNTERFOIL_ADMIN_KEY")
    keyring = Keyring(database)
    gate = Gate(config.logging, [admin_key, *(provider.api_key for provider in config.providers)])
    upstream = HttpUpstream(config, options.env)
    pipeline = Pipeline(config, gate, keyring, upstream, journal, partial(find_owners, database))
    api = build_api(Backend(database, keyring, journal.check_room, lambda: writer.breaker_is_open))

    # The key is made last: after a failure in between, nobody would ever have seen it.
    new_key = KeyService(database, keyring.refresh).create_first(admin_key)
    keyring.refresh()
    greeting = welcome(url_of(listener), config, database.location or "", new_key)

    refresher = asyncio.create_task(keyring.keep_fresh())
    try:
        await serve_until_signal(Front(pipeline, api), listener, lambda: print(greeting, flush=True))
    finally:
        refresher.cancel()
        pipeline.close()
        await upstream.close()
