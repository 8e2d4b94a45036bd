"""`counterfoil serve`, from the first check to the last drain."""

import asyncio
import gc
import logging
import socket
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_network
from pathlib import Path
from typing import Protocol

import uvloop

from counterfoil.access.accounts import Accounts
from counterfoil.access.alerts import Alerts
from counterfoil.access.budgets import Budgets
from counterfoil.access.door import Door
from counterfoil.access.model_rule import ModelRule
from counterfoil.access.rates import Rates
from counterfoil.access.refusals import Refusals
from counterfoil.access.secrets import ADMIN_KEY
from counterfoil.access.shares import Shares
from counterfoil.access.warden import Warden
from counterfoil.access.webhook import Webhook
from counterfoil.api.context import Backend
from counterfoil.config import Config
from counterfoil.config.providers import key_from
from counterfoil.errors import ConfigError
from counterfoil.gateway.http_upstream import HttpUpstream
from counterfoil.gateway.pipeline import Extras, Pipeline
from counterfoil.gateway.ports import Sink
from counterfoil.gateway.rejections import Rejections
from counterfoil.gateway.routing import Router
from counterfoil.runs.service import Runs
from counterfoil.server.config_checks import check_config
from counterfoil.server.config_watch import ConfigWatch
from counterfoil.server.data_folder import claimed
from counterfoil.server.front import Front
from counterfoil.server.install import Install
from counterfoil.server.listener import listen, local_url_of, serve_until_signal, url_of
from counterfoil.server.output import start_logging
from counterfoil.server.publisher import Publisher
from counterfoil.server.sweeper import Sweeper
from counterfoil.server.welcome import welcome
from counterfoil.server.witness import Witness
from counterfoil.services.config_loads import take_up
from counterfoil.services.desk import Desk
from counterfoil.services.first_link import FirstLink
from counterfoil.services.keys import KeyService
from counterfoil.services.past_routing import past_routing
from counterfoil.services.providers import Health
from counterfoil.services.reloads import Reloads
from counterfoil.services.sdk.intake import Intake
from counterfoil.store.database import is_shared, open_database
from counterfoil.store.journal import JOURNAL, Journal
from counterfoil.store.journal_size import bytes_waiting
from counterfoil.store.settings import write_gateway_url
from counterfoil.store.spend import find_spend
from counterfoil.store.stored_objects import find_owners
from counterfoil.store.writer import Writer
from counterfoil.tools.mcp.proxy import McpProxy
from counterfoil.tools.search.backends import Backends
from counterfoil.tools.search.interceptor import Interceptor
from counterfoil.tracing.metrics import Metrics
from counterfoil.tracing.sink import WatchedSink

logger = logging.getLogger(__name__)


class Sample(Protocol):
    """What `counterfoil demo` adds to a server."""

    def sink(self, sink: Sink) -> Sink: ...

    async def run(self, desk: Desk, url: str, link: str) -> None: ...


@dataclass(frozen=True)
class Options:
    config: Config
    data_dir: Path
    database_url: str | None
    host: str
    port: int
    env: Mapping[str, str]
    log_format: str = "text"
    log_level: str | None = None
    sample: Sample | None = None


def serve(options: Options) -> None:
    start_logging(options.log_format, options.log_level)
    with ExitStack() as stack:
        listener = stack.enter_context(listen(options.host, options.port))
        check_config(listener, options.env, options.config)
        try:
            stack.enter_context(claimed(options.data_dir, is_shared=is_shared(options.database_url)))
            database = open_database(options.data_dir, options.database_url, create=True)
            journal = Journal(options.data_dir / JOURNAL)
        except OSError as error:
            raise ConfigError(f"{options.data_dir}: cannot be the data folder: {error.strerror}") from None
        stack.callback(database.close)
        writer = Writer(journal, database)
        install = Install.open(database, options.data_dir, options.config, options.env, writer.catch_up)
        stack.callback(install.tracing.close)
        take_up(install.desk, options.config, install.secret)
        with database.write() as connection:
            write_gateway_url(connection, local_url_of(listener))
        publisher = Publisher(install.notary, options.config.ledger, options.env)
        publisher.start()
        stack.callback(publisher.stop)  # after the writer, so that the last checkpoint covers every call
        gc.freeze()  # what is loaded by now stays for good, and need not be scanned again
        gc.enable()
        writer.start()
        stack.callback(writer.stop)
        uvloop.run(_run(options, listener, install, journal, writer))


async def _run(options: Options, listener: socket.socket, install: Install, journal: Journal, writer: Writer) -> None:
    desk, keyring, gate, tracing = install.desk, install.keyring, install.gate, install.tracing
    config, database = options.config, desk.database
    sweeper = Sweeper(desk, keyring.logging)
    keyring.watch(lambda: sweeper.follow(keyring.logging))
    metrics = Metrics()
    metrics.gauge("journal_backlog_bytes", "Records that wait for the database.", partial(bytes_waiting, journal))
    sink = WatchedSink(options.sample.sink(journal) if options.sample else journal, tracing, metrics)
    rejections, refusals = Rejections(sink), Refusals(gate, journal)
    door = Door(config.security, keyring, refusals)
    webhook = Webhook(config.budget_webhook, options.env) if config.budget_webhook else None
    accounts = Accounts(partial(find_spend, database), lambda: writer.written_until)
    alerts = Alerts(webhook.send if webhook else None)
    shares = Shares(database, journal.folder.name, alerts, lambda: writer.written_until, accounts.today)
    budgets = Budgets(accounts, alerts, config.timeouts.budget_wait_seconds, shares if database.is_shared else None)
    call_rates, batch_rates = Rates(database, "calls"), Rates(database, "batches")
    router = Router(config, lambda: keyring.tuning)
    warden = Warden(door, keyring, ModelRule(router), budgets, call_rates, gate)
    upstream = HttpUpstream(config, options.env, gate.hide_fetched)
    extras = Extras(
        rejections,
        partial(find_owners, database),
        tracing.secrets_of,
        Interceptor(lambda: keyring.tuning.web_search, Backends(lambda: router.config, options.env), gate, sink),
        past_routing=partial(past_routing, database),
    )
    pipeline = Pipeline(router, gate, warden, upstream, sink, extras)
    keyring.watch(partial(asyncio.get_running_loop().call_soon_threadsafe, pipeline.cut_stopped_calls))
    mcp = McpProxy(config, options.env, gate, warden, journal, install.secret.fingerprint)
    keyring.watch(partial(asyncio.get_running_loop().call_soon_threadsafe, mcp.cut_stopped_operations))
    intake, is_behind = Intake(database, keyring, batch_rates, gate), lambda: writer.breaker_is_open
    runs = Runs(install.workshop(config, options.env, partial(local_url_of, listener)), router)
    metrics.gauge("jobs", "Jobs that are on record.", runs.count_by_status, label="status")
    check = partial(check_config, listener, options.env)
    reloads = Reloads(config, options.env, gate, install.secret, check, followers=(mcp.load, router.load))
    backend = Backend(
        reloads=reloads,
        health=Health(pipeline.breakers, upstream.key_trouble),
        desk=desk,
        gate=gate,
        door=door,
        refusals=refusals,
        budgets=budgets,
        notary=install.notary,
        intake=intake,
        check_room=journal.check_room,
        is_behind=is_behind,
        secret=install.secret,
        metrics=metrics,
        runs=runs,
        keyring=keyring,
        first_link=FirstLink(desk),
        is_sample=options.sample is not None,
        mcp=mcp,
    )
    proxies = [ip_network(proxy, strict=False) for proxy in config.security.trusted_proxies]
    front = Front(pipeline, mcp, backend, proxies, config.security.allow_origins, Witness(gate, tracing))

    # The key is made last: after a failure in between, nobody would ever have seen it.
    new_key = KeyService(desk).create_first(key_from(options.env, ADMIN_KEY))
    greeting = welcome(url_of(listener), config, database.location or "", new_key, backend.first_link.token)

    sweeper.start()
    runs.dispatcher.start()
    upkeep = keyring.keep_fresh, shares.keep_in_step, call_rates.keep_giving_back, batch_rates.keep_giving_back
    chores = [asyncio.create_task(chore()) for chore in upkeep]
    until_the_signal = [asyncio.create_task(ConfigWatch(reloads, desk).keep_watching())]
    if options.sample:
        link = f"{url_of(listener)}/login?token={backend.first_link.token}"
        until_the_signal.append(asyncio.create_task(options.sample.run(desk, url_of(listener), link)))
    if webhook:
        chores.append(asyncio.create_task(webhook.keep_posting()))

    def leave() -> None:
        for task in until_the_signal:
            task.cancel()
        runs.leave()
        mcp.leave()

    try:
        await serve_until_signal(front, listener, greeting, leave)
    finally:
        await mcp.close()
        await asyncio.to_thread(runs.dispatcher.close)
        for chore in chores + until_the_signal:
            chore.cancel()
        pipeline.close()
        sweeper.stop()
        rejections.close()
        refusals.close()
        await upstream.close()
