"""A node's parts on the event loop, and how they fit together."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from ipaddress import ip_network

from counterfoil.access.accounts import Accounts
from counterfoil.access.alerts import Alerts
from counterfoil.access.budgets import Budgets
from counterfoil.access.door import Door
from counterfoil.access.model_rule import ModelRule
from counterfoil.access.rates import Rates
from counterfoil.access.refusals import Refusals
from counterfoil.access.shares import Shares
from counterfoil.access.warden import Warden
from counterfoil.access.webhook import Webhook
from counterfoil.api.context import Backend
from counterfoil.gateway.http_upstream import HttpUpstream
from counterfoil.gateway.pipeline import Extras, Pipeline
from counterfoil.gateway.rejections import Rejections
from counterfoil.gateway.routing import Router
from counterfoil.runs.service import Runs
from counterfoil.server.config_checks import check_config
from counterfoil.server.front import Front
from counterfoil.server.install import Install
from counterfoil.server.options import Options
from counterfoil.server.ports import Ports
from counterfoil.server.sweeper import Sweeper
from counterfoil.server.witness import Witness
from counterfoil.services.past_routing import past_routing
from counterfoil.services.providers import Health
from counterfoil.services.reloads import Reloads
from counterfoil.services.sdk.intake import Intake
from counterfoil.store.journal import Journal
from counterfoil.store.journal_size import bytes_waiting
from counterfoil.store.spend import find_spend
from counterfoil.store.stored_objects import find_owners
from counterfoil.store.writer import Writer
from counterfoil.tools.mcp.proxy import McpProxy
from counterfoil.tools.search.backends import Backends
from counterfoil.tools.search.interceptor import Interceptor
from counterfoil.tracing.metrics import Metrics
from counterfoil.tracing.sink import WatchedSink

_RECORD_LAG_SECONDS = 2  # within which another node has written a call that ended


class Application:
    """Make it on the event loop."""

    def __init__(self, options: Options, ports: Ports, install: Install, journal: Journal, writer: Writer) -> None:
        config, env, keyring, gate = options.config, options.env, install.keyring, install.gate
        self._options, self._install, self._journal, self._writer = options, install, journal, writer
        self._database = install.desk.database
        self._chores: list[Callable[[], Coroutine[None, None, None]]] = [keyring.keep_fresh]
        self._leaving = asyncio.Event()
        self._metrics, self._router = Metrics(), Router(config, lambda: keyring.tuning)

        self._refusals = Refusals(gate, journal)
        self._door, self._budgets = Door(config.security, keyring, self._refusals), self._new_budgets()
        warden = Warden(self._door, keyring, ModelRule(self._router), self._budgets, self._new_rates("calls"), gate)

        sink = WatchedSink(options.sample.sink(journal) if options.sample else journal, install.tracing, self._metrics)
        self._rejections, self._upstream = Rejections(sink), HttpUpstream(config, env, gate.hide_fetched)
        self._pipeline = Pipeline(self._router, gate, warden, self._upstream, sink, self._new_extras(sink))
        self._mcp = McpProxy(config, env, gate, warden, journal, install.secret.fingerprint)
        self._runs = Runs(install.workshop(config, env, lambda: ports.local_url), self._router)
        self._sweeper = Sweeper(install.desk, keyring.logging)
        self._connect_watchers()

        self.backend = self._new_backend(ports)
        proxies = [ip_network(proxy, strict=False) for proxy in config.security.trusted_proxies]
        witness = Witness(gate, install.tracing)
        self.front = Front(self._pipeline, self._mcp, self.backend, proxies, config.security.allow_origins, witness)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        self._sweeper.start()
        self._runs.dispatcher.start()
        chores = [asyncio.create_task(chore()) for chore in self._chores]
        handover = asyncio.create_task(self._hand_jobs_over())
        try:
            yield
        finally:
            self._leaving.set()
            await self._mcp.close()
            await handover
            for chore in chores:
                chore.cancel()
            self._pipeline.close()
            self._sweeper.stop()
            self._rejections.close()
            self._refusals.close()
            await self._upstream.close()

    def leave(self) -> None:
        """Ends what would never end by itself."""
        self._runs.leave()
        self._mcp.leave()
        self._leaving.set()

    async def _hand_jobs_over(self) -> None:
        """While open calls end. Until its queue is closed, this node would take jobs and drop them."""
        await self._leaving.wait()
        await asyncio.to_thread(self._runs.dispatcher.close)

    def _new_budgets(self) -> Budgets:
        config, database, writer = self._options.config, self._database, self._writer
        webhook = Webhook(config.budget_webhook, self._options.env) if config.budget_webhook else None
        accounts = Accounts(partial(find_spend, database), lambda: writer.written_until)
        alerts, shares = Alerts(webhook.send if webhook else None), None
        if webhook:
            self._chores.append(webhook.keep_posting)
        if database.is_shared:
            shares = Shares(database, self._journal.folder.name, alerts, lambda: writer.written_until, accounts.today)
            self._chores.append(shares.keep_in_step)
        return Budgets(accounts, alerts, config.timeouts.budget_wait_seconds, shares)

    def _new_rates(self, counted: str) -> Rates:
        rates = Rates(self._database, counted)
        self._chores.append(rates.keep_giving_back)
        return rates

    def _new_extras(self, sink: WatchedSink) -> Extras:
        install, backends = self._install, Backends(lambda: self._router.config, self._options.env)
        return Extras(
            self._rejections,
            partial(find_owners, self._database),
            install.tracing.secrets_of,
            Interceptor(lambda: install.keyring.tuning.web_search, backends, install.gate, sink),
            past_routing=partial(past_routing, self._database),
            record_lag_seconds=_RECORD_LAG_SECONDS if self._database.is_shared else 0,
        )

    def _connect_watchers(self) -> None:
        keyring, on_the_loop = self._install.keyring, asyncio.get_running_loop().call_soon_threadsafe
        keyring.watch(lambda: self._sweeper.follow(keyring.logging))
        keyring.watch(partial(on_the_loop, self._pipeline.cut_stopped_calls))
        keyring.watch(partial(on_the_loop, self._mcp.cut_stopped_operations))
        backlog = partial(bytes_waiting, self._journal)
        self._metrics.gauge("journal_backlog_bytes", "Records that wait for the database.", backlog)
        self._metrics.gauge("jobs", "Jobs that are on record.", self._runs.count_by_status, label="status")

    def _new_backend(self, ports: Ports) -> Backend:
        options, install = self._options, self._install
        check, followers = partial(check_config, options, ports), (self._mcp.load, self._router.load)
        return Backend(
            reloads=Reloads(options.config, options.env, install.gate, install.secret, check, followers),
            health=Health(self._pipeline.breakers, self._upstream.key_trouble),
            desk=install.desk,
            gate=install.gate,
            door=self._door,
            refusals=self._refusals,
            budgets=self._budgets,
            notary=install.notary,
            intake=Intake(self._database, install.keyring, self._new_rates("batches"), install.gate),
            check_room=self._journal.check_room,
            is_behind=lambda: self._writer.breaker_is_open,
            secret=install.secret,
            metrics=self._metrics,
            runs=self._runs,
            keyring=install.keyring,
            public_url=options.public_url,
            is_sample=options.sample is not None,
            mcp=self._mcp,
        )
