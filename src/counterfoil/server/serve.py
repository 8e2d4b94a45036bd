"""`counterfoil serve`, from the first check to the last drain."""

import asyncio
import gc
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_network
from pathlib import Path

import uvloop

from counterfoil.access.accounts import Accounts
from counterfoil.access.alerts import Alerts
from counterfoil.access.budgets import Budgets
from counterfoil.access.door import Door
from counterfoil.access.keyring import Keyring
from counterfoil.access.model_rule import ModelRule
from counterfoil.access.warden import Warden
from counterfoil.access.webhook import Webhook
from counterfoil.api.app import build_api
from counterfoil.api.context import Backend
from counterfoil.config import Config
from counterfoil.config.providers import key_from
from counterfoil.errors import ConfigError
from counterfoil.gateway.http_upstream import HttpUpstream
from counterfoil.gateway.pipeline import Pipeline
from counterfoil.gateway.rejections import Rejections
from counterfoil.gateway.routing import Router
from counterfoil.records.gate import LiveGate
from counterfoil.server.data_folder import claimed
from counterfoil.server.front import Front
from counterfoil.server.listener import listen, refuse_loops, serve_until_signal, url_of
from counterfoil.server.output import start_logging
from counterfoil.server.sweeper import Sweeper
from counterfoil.server.welcome import welcome
from counterfoil.services.holders import Desk
from counterfoil.services.keys import KeyService
from counterfoil.services.scope import OPERATOR
from counterfoil.services.settings import LoggingService
from counterfoil.store.database import Database, open_database
from counterfoil.store.journal import JOURNAL, Journal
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
            stack.enter_context(claimed(options.data_dir))
            database = open_database(options.data_dir, options.database_url, create=True)
            journal = Journal(options.data_dir / JOURNAL)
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
    desk = Desk(database, OPERATOR, keyring.refresh, writer.catch_up)
    LoggingService(desk).pin(config.pinned_logging)
    gate = LiveGate(keyring.logging, [admin_key, *(provider.api_key for provider in config.providers)])
    sweeper = Sweeper(desk, keyring.logging)
    keyring.watch(lambda: gate.follow(keyring.logging))
    keyring.watch(lambda: sweeper.follow(keyring.logging))
    rejections = Rejections(journal)
    door = Door(config.security, keyring, gate, rejections)
    webhook = Webhook(config.budget_webhook, options.env) if config.budget_webhook else None
    accounts = Accounts(database, lambda: writer.written_until)
    budgets = Budgets(accounts, Alerts(webhook.send if webhook else None), config.timeouts.budget_wait_seconds)
    warden = Warden(door, keyring, ModelRule(Router(config)), budgets, gate)
    upstream = HttpUpstream(config, options.env)
    pipeline = Pipeline(config, gate, warden, upstream, journal, rejections, partial(find_owners, database))
    keyring.watch(partial(asyncio.get_running_loop().call_soon_threadsafe, pipeline.cut_stopped_calls))
    api = build_api(Backend(desk, keyring, door, budgets, journal.check_room, lambda: writer.breaker_is_open))
    front = Front(pipeline, api, [ip_network(proxy, strict=False) for proxy in config.security.trusted_proxies])

    # The key is made last: after a failure in between, nobody would ever have seen it.
    new_key = KeyService(desk).create_first(admin_key)
    greeting = welcome(url_of(listener), config, database.location or "", new_key)

    sweeper.start()
    chores = [asyncio.create_task(keyring.keep_fresh())]
    if webhook:
        chores.append(asyncio.create_task(webhook.keep_posting()))
    try:
        await serve_until_signal(front, listener, lambda: print(greeting, flush=True))
    finally:
        for chore in chores:
            chore.cancel()
        pipeline.close()
        sweeper.stop()
        rejections.close()
        await upstream.close()
