"""A node's parts on the event loop, and how they fit together."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import asynccontextmanager
from functools import partial
from ipaddress import ip_network

from counterfoil.access.admission import KeyAdmission, ModelAllowlist
from counterfoil.access.authenticator import Authenticator, AuthFailureLog
from counterfoil.admin.providers import ProviderHealth
from counterfoil.admin.reload import ConfigReloader
from counterfoil.alerts.webhook import Webhook
from counterfoil.api.context import Backend
from counterfoil.budgets.accounts import Accounts
from counterfoil.budgets.allocation import Allocator
from counterfoil.budgets.budgets import Budgets
from counterfoil.budgets.rate_limits import ClusterRateLimiter
from counterfoil.budgets.warnings import BudgetWarnings
from counterfoil.gateway.recorder import Recorder
from counterfoil.gateway.rejections import RejectionAggregator
from counterfoil.gateway.services import Services
from counterfoil.mcp.proxy import McpProxy
from counterfoil.routing.router import Router
from counterfoil.runs.components import Runs
from counterfoil.sdk_records.ingest import BatchIngester
from counterfoil.server.asgi import AsgiRouter, RequestObserver
from counterfoil.server.background import RetentionWorker
from counterfoil.server.options import Options, Ports, check_config
from counterfoil.server.pipeline import build_pipeline
from counterfoil.server.resources import Resources
from counterfoil.store.journal.files import Journal, bytes_waiting
from counterfoil.store.journal.writer import JournalWriter
from counterfoil.store.usage.totals import find_spend
from counterfoil.tracing.metrics import Metrics
from counterfoil.tracing.sink import TracingSink
from counterfoil.upstream.aiohttp_client import HttpUpstream
from counterfoil.upstream.auth import AuthenticatedUpstream
from counterfoil.web_search.backends import Backends
from counterfoil.web_search.loop import Interceptor


class Application:
    """Make it on the event loop."""

    def __init__(
        self, options: Options, ports: Ports, install: Resources, journal: Journal, writer: JournalWriter
    ) -> None:
        config, env, access_cache, privacy = options.config, options.env, install.access_cache, install.privacy
        self._options, self._install, self._journal, self._writer = options, install, journal, writer
        self._database = install.context.database
        self._chores: list[Callable[[], Coroutine[None, None, None]]] = [access_cache.refresh_forever]
        self._leaving = asyncio.Event()
        self._metrics, self._router = Metrics(), Router(config, lambda: access_cache.runtime_settings)

        self._refusals = AuthFailureLog(privacy, journal)
        self._authenticator, self._budgets = (
            Authenticator(config.security, access_cache, self._refusals),
            self._new_budgets(),
        )
        admission = KeyAdmission(
            self._authenticator,
            access_cache,
            ModelAllowlist(self._router),
            self._budgets,
            self._new_rates("calls"),
            privacy,
        )

        sink = TracingSink(options.demo.sink(journal) if options.demo else journal, install.tracing, self._metrics)
        self._rejections, self._http = RejectionAggregator(sink), HttpUpstream(config, env)
        self._upstream = AuthenticatedUpstream(self._http, env, privacy.add_fetched_key)
        recorder, backends = Recorder(privacy, sink, self._rejections), Backends(lambda: self._router.config, env)
        search = Interceptor(lambda: access_cache.runtime_settings.web_search, backends, recorder)
        self._services = Services(
            self._router, admission, self._upstream, recorder, search, install.tracing.member_secrets
        )
        self._pipeline = build_pipeline(self._services, self._database)
        self._mcp = McpProxy(config, env, privacy, admission, journal, install.secret.fingerprint)
        self._runs = Runs(install.worker_context(config, env, lambda: ports.local_url), self._router)
        self._sweeper = RetentionWorker(install.context, access_cache.logging)
        self._connect_watchers()

        self.backend = self._new_backend(ports)
        proxies = [ip_network(proxy, strict=False) for proxy in config.security.trusted_proxies]
        witness = RequestObserver(privacy, install.tracing)
        self.front = AsgiRouter(
            self._pipeline, self._mcp, self.backend, proxies, config.security.allow_origins, witness
        )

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
            await self._http.close()

    def begin_shutdown(self) -> None:
        """Ends what would never end by itself."""
        self._runs.begin_shutdown()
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
        alerts, shares = BudgetWarnings(webhook.send if webhook else None), None
        if webhook:
            self._chores.append(webhook.post_forever)
        if database.is_shared:
            shares = Allocator(
                database, self._journal.directory.name, alerts, lambda: writer.written_until, accounts.today
            )
            self._chores.append(shares.keep_in_step)
        return Budgets(accounts, alerts, config.timeouts.budget_wait_seconds, shares)

    def _new_rates(self, counted: str) -> ClusterRateLimiter:
        rates = ClusterRateLimiter(self._database, counted)
        self._chores.append(rates.keep_giving_back)
        return rates

    def _connect_watchers(self) -> None:
        access_cache, on_the_loop = self._install.access_cache, asyncio.get_running_loop().call_soon_threadsafe
        access_cache.watch(lambda: self._sweeper.follow(access_cache.logging))
        access_cache.watch(partial(on_the_loop, self._pipeline.cut_stopped_calls))
        access_cache.watch(partial(on_the_loop, self._mcp.cut_stopped_operations))
        backlog = partial(bytes_waiting, self._journal)
        self._metrics.gauge("journal_backlog_bytes", "Records that wait for the database.", backlog)
        self._metrics.gauge("jobs", "Jobs that are on record.", self._runs.count_by_status, label="status")

    def _new_backend(self, ports: Ports) -> Backend:
        options, install = self._options, self._install
        check, followers = partial(check_config, options, ports), (self._mcp.load, self._router.load)
        return Backend(
            reloads=ConfigReloader(options.config, options.env, install.privacy, install.secret, check, followers),
            health=ProviderHealth(self._services.breakers, self._upstream.key_problem),
            context=install.context,
            privacy=install.privacy,
            authenticator=self._authenticator,
            refusals=self._refusals,
            budgets=self._budgets,
            checkpoints=install.checkpoints,
            intake=BatchIngester(self._database, install.access_cache, self._new_rates("batches"), install.privacy),
            check_room=self._journal.check_room,
            is_behind=lambda: self._writer.breaker_is_open,
            secret=install.secret,
            metrics=self._metrics,
            runs=self._runs,
            access_cache=install.access_cache,
            public_url=options.public_url,
            is_sample=options.demo is not None,
            mcp=self._mcp,
        )
