"""Creates a node's services and wires them together."""

import asyncio
from collections.abc import AsyncIterator, Callable, Coroutine, Sequence
from contextlib import asynccontextmanager
from functools import partial
from ipaddress import ip_network
from typing import TYPE_CHECKING

from counterfoil.access.admission import KeyAdmission, ModelAllowlist
from counterfoil.access.authenticator import Authenticator, AuthFailureLog
from counterfoil.access.reads import ReadLog
from counterfoil.admin.providers import ProviderHealth
from counterfoil.admin.settings import ConfigReloader
from counterfoil.alerts.monitor import AlertMonitor
from counterfoil.alerts.sender import AlertSender
from counterfoil.api.backend import Backend
from counterfoil.budgets.accounts import Accounts, BudgetWarnings
from counterfoil.budgets.allocation import Allocator
from counterfoil.budgets.budgets import Budgets
from counterfoil.budgets.rate_limits import ClusterRateLimiter
from counterfoil.core.budget import Cap
from counterfoil.core.tags import LabelKind
from counterfoil.gateway.local_models import LocalModelFinder
from counterfoil.gateway.recorder import Recorder
from counterfoil.gateway.rejections import RejectionAggregator
from counterfoil.gateway.request_body import BodyReader
from counterfoil.gateway.services import Services
from counterfoil.gateway.stored_responses import StoredObjects
from counterfoil.loop_guard.hook import LoopGuard
from counterfoil.mcp.proxy import McpProxy
from counterfoil.routing.router import Router
from counterfoil.runs.components import Runs
from counterfoil.sdk_records.ingest import BatchIngester
from counterfoil.server.asgi import AsgiRouter, RequestObserver
from counterfoil.server.background import RetentionWorker, keep_disk_reserve, keep_summaries
from counterfoil.server.batches import Batches
from counterfoil.server.options import Options, Ports, check_config
from counterfoil.server.pipeline import build_pipeline
from counterfoil.server.process import keep_collecting_garbage
from counterfoil.server.resources import Resources
from counterfoil.server.single_sign_on import SingleSignOnLoader
from counterfoil.store.journal.files import Journal, bytes_waiting
from counterfoil.store.journal.writer import JournalWriter
from counterfoil.store.logs.open_batches import find_holds
from counterfoil.store.usage.totals import find_spend
from counterfoil.tracing.metrics import Metrics
from counterfoil.tracing.tracer import TracingSink
from counterfoil.upstream.auth import AuthenticatedUpstream
from counterfoil.upstream.http_client import HttpUpstream
from counterfoil.web_search.loop import Backends, Interceptor

if TYPE_CHECKING:
    from counterfoil.batches.routes import BatchRoutes
    from counterfoil.routing.balancer import Balancer


class Application:
    """The services of one node, and the ASGI app that serves them. Create it on the event loop."""

    def __init__(
        self, options: Options, ports: Ports, resources: Resources, journal: Journal, writer: JournalWriter
    ) -> None:
        config, env, access_cache, privacy = options.config, options.env, resources.access_cache, resources.privacy
        self._options, self._resources, self._journal, self._writer = options, resources, journal, writer
        self._database = resources.context.database
        self._loops: list[Callable[[], Coroutine[None, None, None]]] = [
            access_cache.refresh_forever,
            keep_collecting_garbage,
            partial(keep_disk_reserve, options.data_dir),
            partial(keep_summaries, self._database),
        ]
        self._stopping = asyncio.Event()
        self.bodies = BodyReader(options.in_flight_mb)
        self._metrics, self._router = Metrics(), Router(config, lambda: access_cache.runtime_settings)

        self._auth_failures = AuthFailureLog(privacy, journal)
        self._authenticator = Authenticator(access_cache, self._auth_failures, self._database, resources.secret)
        self._alerts = AlertSender(self._database, config, env, resources.secret, lambda: access_cache.alerts)
        self._budgets = self._new_budgets()
        allowlist, limiter = ModelAllowlist(self._router), self._limiter("calls")
        admission = KeyAdmission(self._authenticator, access_cache, allowlist, self._budgets, limiter, privacy)

        store = options.demo.sink(journal) if options.demo else journal
        sink = TracingSink(store, resources.tracing, self._metrics, self._router.provider)
        self._rejections, self._http = RejectionAggregator(sink), HttpUpstream(config, env)
        self._upstream = AuthenticatedUpstream(self._http, env, privacy.add_fetched_key)
        recorder, backends = Recorder(privacy, sink, self._rejections), Backends(lambda: self._router.config, env)
        search = Interceptor(lambda: access_cache.runtime_settings.web_search, backends, recorder)
        self._services = Services(
            self._router,
            admission,
            self._upstream,
            recorder,
            search,
            resources.tracing.member_secrets,
            self._new_balancer,
        )
        finder, batches = LocalModelFinder(self._services, self._http), partial(self._new_batches, ports, sink)
        guard = LoopGuard(access_cache, self._database, resources.secret, privacy, self._alerts.send)
        self._pipeline = build_pipeline(self._services, self._database, [finder, guard], batches)
        self._mcp = McpProxy(config, env, privacy, admission, journal, resources.secret.fingerprint)
        self._runs = Runs(resources.worker_context(config, env, lambda: ports.local_url), self._router)
        self._retention = RetentionWorker(resources.context, access_cache.logging)
        self._health = ProviderHealth(self._services.breakers, self._upstream.key_problem)
        self._connect_watchers()
        self._connect_alerts()

        self.backend = self._new_backend(ports)
        proxies = [ip_network(proxy, strict=False) for proxy in config.security.trusted_proxies]
        observer, origins = RequestObserver(privacy, resources.tracing), config.security.allow_origins
        self.asgi = AsgiRouter(self._pipeline, self._mcp, self.backend, proxies, origins, observer)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        """Run the background work, and close every service on exit."""
        self._retention.start()
        self._runs.dispatcher.start()
        tasks = [asyncio.create_task(loop()) for loop in self._loops]
        handover = asyncio.create_task(self._hand_jobs_over())
        try:
            yield
        finally:
            self._stopping.set()
            await self._mcp.close()
            await handover
            for task in tasks:
                task.cancel()
            self._pipeline.close()
            self._retention.stop()
            self._rejections.close()
            self._auth_failures.close()
            await self._upstream.close()
            await self._http.close()

    def begin_shutdown(self) -> None:
        """End the jobs and streams that would otherwise stay open through the grace period."""
        self._runs.begin_shutdown()
        self._mcp.end_listeners()
        self._stopping.set()

    async def _hand_jobs_over(self) -> None:
        """Close the job queue while open calls finish, or this node would keep taking jobs and dropping them."""
        await self._stopping.wait()
        await asyncio.to_thread(self._runs.dispatcher.close)

    def _new_budgets(self) -> Budgets:
        config, database, writer = self._options.config, self._database, self._writer
        accounts = Accounts(
            partial(find_spend, database),
            lambda: writer.written_until,
            in_thread=database.threads.run_for_call,
            holds=() if database.is_shared else find_holds(database),  # otherwise the allocator reads them
        )
        access_cache = self._resources.access_cache
        access_cache.watch(lambda: accounts.set_adjustments(access_cache.adjustments))
        alerts, allocator = BudgetWarnings(self._alerts.send), None
        if database.is_shared:
            node_id = self._journal.directory.name
            allocator = Allocator(database, node_id, alerts, lambda: writer.written_until, accounts.clock)
            self._loops.append(allocator.run)
        return Budgets(accounts, alerts, config.timeouts.budget_wait_seconds, allocator)

    def _new_batches(self, ports: Ports, sink: TracingSink, stored: StoredObjects) -> Batches:
        options, resources = self._options, self._resources

        def caps_of(key_id: int) -> Sequence[Cap]:
            """Return the caps that a key's batch may be under. Its hold says which of them it is."""
            principals = resources.access_cache.principals
            principal = principals.by_key_id.get(key_id)
            return (*(principal.caps if principal else ()), *principals.label_caps.values())

        def has_cap(workspace_id: int, kind: LabelKind, name: str) -> bool:
            return (workspace_id, kind, name) in resources.access_cache.principals.label_caps

        def load() -> "BatchRoutes":
            from counterfoil.batches.context import BatchContext
            from counterfoil.batches.routes import BatchRoutes

            parts = self._services, stored, self._database, self._budgets, options.data_dir
            url = options.public_url or ports.url, bool(options.public_url)
            records = sink.report, resources.context.await_records
            return BatchRoutes(
                BatchContext(*parts, *url, caps_of, has_cap, resources.access_cache.is_stopped, *records)
            )

        batches = Batches(self._database, load)
        self._loops.append(batches.bill_forever)
        return batches

    def _limiter(self, counted: str) -> ClusterRateLimiter:
        limiter = ClusterRateLimiter(self._database, counted)
        self._loops.append(limiter.return_unused_permits)
        return limiter

    def _connect_watchers(self) -> None:
        access_cache, call_on_loop = self._resources.access_cache, asyncio.get_running_loop().call_soon_threadsafe
        access_cache.watch(lambda: self._retention.follow(access_cache.logging))
        access_cache.watch(partial(call_on_loop, self._pipeline.cut_stopped_calls))
        access_cache.watch(partial(call_on_loop, self._mcp.cut_stopped_calls))
        self._services.pricer.use_price_list(access_cache.price_list)
        access_cache.watch(lambda: self._services.pricer.use_price_list(access_cache.price_list))
        access_cache.watch_erasures(self._services.turns.clear)
        self._limit_bodies()
        access_cache.watch(self._limit_bodies)
        backlog = partial(bytes_waiting, self._journal)
        self._metrics.gauge("journal_backlog_bytes", "Bytes of records waiting for the database.", backlog)
        self._metrics.gauge("adjustments_usd", "The sum of all adjustments.", lambda: access_cache.adjustments_usd)
        self._metrics.gauge("jobs", "Stored jobs, by status.", self._runs.count_by_status, label="status")
        description = "Whether a provider's latest calls worked. It is absent before the first."
        self._metrics.gauge(
            "provider_up", description, lambda: self._health.readings(self._router.config), label="provider"
        )

    def _limit_bodies(self) -> None:
        self.bodies.max_body = self._resources.access_cache.runtime_settings.security.max_request_body_size_bytes

    def _new_balancer(self) -> "Balancer":
        from counterfoil.budgets.deployment_limits import ClusterDeploymentLimits
        from counterfoil.routing.balancer import Balancer
        from counterfoil.store.logs.deployments import find_deployment

        database = self._database
        limits = ClusterDeploymentLimits(database) if database.is_shared else None
        return Balancer(limits, partial(database.threads.run_for_call, find_deployment, database))

    def _connect_alerts(self) -> None:
        alerts, monitor = self._alerts, AlertMonitor(self._database, self._services, self._alerts)
        self._loops += alerts.store_forever, alerts.deliver_forever, monitor.watch_providers, monitor.watch_spend

    def _new_backend(self, ports: Ports) -> Backend:
        options, resources = self._options, self._resources
        sign_on = SingleSignOnLoader(options.config, options.env, resources)
        self._loops.append(sign_on.recheck_forever)
        check, followers = partial(check_config, options, ports), (self._mcp.load, self._router.load, sign_on.load)
        return Backend(
            reloads=ConfigReloader(options.config, options.env, resources.privacy, resources.secret, check, followers),
            health=self._health,
            upstream=self._upstream,
            context=resources.context,
            privacy=resources.privacy,
            authenticator=self._authenticator,
            refusals=self._auth_failures,
            reads=ReadLog(resources.privacy, self._journal),
            budgets=self._budgets,
            checkpoints=resources.checkpoints,
            intake=BatchIngester(self._database, resources.access_cache, self._limiter("batches"), resources.privacy),
            check_room=self._journal.check_room,
            is_behind=lambda: self._writer.breaker_is_open or self._database.threads.is_stalled,
            secret=resources.secret,
            metrics=self._metrics,
            runs=self._runs,
            access_cache=resources.access_cache,
            public_url=options.public_url,
            is_sample=options.demo is not None,
            mcp=self._mcp,
            alerts=self._alerts,
            single_sign_on=sign_on.get,
        )
