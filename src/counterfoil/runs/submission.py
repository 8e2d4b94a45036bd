"""Takes jobs in."""

import secrets
from dataclasses import dataclass, replace
from decimal import Decimal

import msgspec
from pydantic import BaseModel

from counterfoil import money
from counterfoil.access.model_rule import ModelRule
from counterfoil.clock import now_us
from counterfoil.errors import ConfigError, HttpError
from counterfoil.gateway.visit import MAX_LABEL, Visit
from counterfoil.runs.harbor.tasks import DEFAULT_AGENT
from counterfoil.runs.models import Models
from counterfoil.runs.order import AgentOrder, Order
from counterfoil.runs.workshop import Workshop
from counterfoil.services import scope
from counterfoil.services.desk import Desk
from counterfoil.services.jobs import history
from counterfoil.services.jobs.jobs import JobService
from counterfoil.services.jobs.shapes import UPLOADED, AgentRun, ExecuteTasks, Rerun
from counterfoil.services.jobs.views import ticket
from counterfoil.store.database import Connection
from counterfoil.store.jobs.archives import find_archive, note_use
from counterfoil.store.jobs.rows import Job, Kind, TrialRow, add_job, find_job, lock_jobs, newest_jobs, trials_of
from counterfoil.wire.jsontext import JsonObject

MAX_QUEUED = 1000  # in one workspace
_ID_PREFIXES = {"agent": "agent-run", "harbor": "harbor-job"}


@dataclass(frozen=True)
class _Request:
    kind: Kind
    order: Order
    task_slug: str | None
    budget: int | None
    text: str  # tells whether a repeated request is the same


class Submission:
    def __init__(self, shop: Workshop, models: Models, desk: Desk, visit: Visit) -> None:
        self._shop = shop
        self._models = models
        self._desk = desk
        self._visit = visit

    def agent_run(self, run: AgentRun) -> JsonObject:
        name = run.harbor_agent or DEFAULT_AGENT
        agents = (AgentOrder(name, name, run.model),)
        order = Order(agents=agents, instruction=run.instruction, timeout_sec=run.timeout_sec)
        return self._enqueue(_Request("agent", order, None, _amount(run.budget_usd), _text(run)))

    def execute_tasks(self, wanted: ExecuteTasks) -> JsonObject:
        order = Order(
            agents=tuple(AgentOrder(agent.name, agent.harbor_agent, agent.model) for agent in wanted.agents),
            archive_url=wanted.metadata.task_archive_url,
            tasks=tuple(wanted.tasks or ()),
            attempts=wanted.n_attempts,
            concurrency=wanted.n_concurrent,
            trial_budget=_amount(wanted.trial_budget_usd),
            timeout_sec=wanted.timeout_sec,
            accept_host_tools=wanted.accept_host_tools,
        )
        return self._enqueue(_Request("harbor", order, wanted.task_slug, _amount(wanted.budget_usd), _text(wanted)))

    def rerun(self, job_id: str, rerun: Rerun) -> JsonObject:
        """A new job, with the old one's caps and correlation id unless the request has its own."""
        job = JobService(self._desk).find(job_id)
        order = self._order_of(job)
        with self._desk.database.read() as connection:
            trials = trials_of(connection, job.id)
        if trials:
            failures = tuple((each.task, each.name, each.attempt) for each in trials if _has_failed(each, rerun))
            if not failures:
                raise HttpError(409, "nothing_to_rerun", "No trial of this job has failed.")
            order = msgspec.structs.replace(order, only=failures)
        if "trial_budget_usd" in rerun.model_fields_set:
            order = msgspec.structs.replace(order, trial_budget=_amount(rerun.trial_budget_usd))
        budget = _amount(rerun.budget_usd) if "budget_usd" in rerun.model_fields_set else job.budget
        if not self._visit.headers.get("x-correlation-id"):
            self._visit.correlate(job.correlation_id)
        return self._enqueue(_Request(job.kind, order, job.task_slug, budget, job.id + _text(rerun)))

    def _order_of(self, job: Job) -> Order:
        if job.finished_us is None:
            raise HttpError(409, "job_not_ended", "The job has not ended, so its failures are not known.")
        if job.absence or job.sealed_order is None:
            raise HttpError(410, f"job_{job.absence}", f"What this job was to do is gone: {job.absence}.")
        try:
            return Order.unsealed(job.sealed_order, self._shop.secret)
        except ConfigError as error:
            raise HttpError(410, "job_unreadable", str(error)) from None

    def _enqueue(self, request: _Request) -> JsonObject:
        if self._shop.settings.serve_runs_jobs:
            self._shop.harbor.check_installed()
        agents = tuple(map(self._models.resolved, request.order.agents))
        self._check_models(agents)
        request = replace(request, order=msgspec.structs.replace(request.order, agents=agents))
        with self._desk.database.write() as connection:
            lock_jobs(connection)
            return ticket(self._earlier(connection, request) or self._add(connection, request))

    def _check_models(self, agents: tuple[AgentOrder, ...]) -> None:
        grant, rule = self._shop.keyring.grants.by_key_id.get(self._desk.caller.key_id), ModelRule(self._models.router)
        if grant and (allowed := grant.key.allowed_models) is not None:
            for model in filter(None, (agent.gateway_model for agent in agents)):
                if not rule.allows(allowed, model):
                    raise HttpError(403, "model_not_allowed", f"This key may not use `{model}`.", param="model")

    def _earlier(self, connection: Connection, request: _Request) -> Job | None:
        if (idempotency_key := self._idempotency_key()) is None:
            return None
        job = find_job(connection, key_id=self._desk.caller.key_id, idempotency_key=idempotency_key)
        if job and job.fingerprint != self._shop.secret.fingerprint(request.text):
            message = f"This `Idempotency-Key` was used for another request, which became {job.id}."
            raise HttpError(409, "idempotency_key_reused", message)
        return job

    def _idempotency_key(self) -> str | None:
        if len(given := self._visit.headers.get("idempotency-key", "")) > MAX_LABEL:
            raise HttpError(400, "invalid_header", f"`Idempotency-Key` may be up to {MAX_LABEL} characters.")
        return self._shop.secret.fingerprint(given) if given else None

    def _add(self, connection: Connection, request: _Request) -> Job:
        caller, gate, secret = self._desk.caller, self._desk.scribe.gate, self._shop.secret
        if newest_jobs(connection, 0, 0, workspace_id=caller.workspace_id, status="queued")[1] >= MAX_QUEUED:
            raise HttpError(429, "queue_full", f"A workspace may have up to {MAX_QUEUED:,} jobs waiting.")
        job = add_job(
            connection,
            id=f"{_ID_PREFIXES[request.kind]}-{secrets.token_hex(8)}",
            kind=request.kind,
            workspace_id=caller.workspace_id,
            member_id=caller.member_id,
            key_id=caller.key_id,
            correlation_id=gate.text(self._visit.labels.correlation_id),
            otel_trace_id=self._visit.otel_trace_id,
            idempotency_key=self._idempotency_key(),
            fingerprint=secret.fingerprint(request.text),
            sealed_order=request.order.sealed(secret),
            task_slug=gate.label(request.task_slug),
            archive_id=self._upload_for(connection, request.order.archive_url or ""),
            budget=request.budget,
            status="queued",
            created_us=now_us(),
            shelf=self._shop.settings.artifacts,
        )
        history.tell(connection, job.id, "admission", "started")
        history.audit(self._desk, connection, job, "submit", budget_usd=money.to_usd(job.budget))
        return job

    def _upload_for(self, connection: Connection, url: str) -> str | None:
        if not url.startswith(UPLOADED):
            return None
        archive = find_archive(connection, url.removeprefix(UPLOADED))
        if archive is None or not scope.own(self._desk.caller).items() <= vars(archive).items():
            message = "No archive of yours has that URL. It may have expired: upload it again."
            raise HttpError(422, "archive_not_found", message, param="metadata")
        note_use(connection, archive.id)
        return archive.id


def _has_failed(trial: TrialRow, rerun: Rerun) -> bool:
    return trial.status != "succeeded" or (not rerun.errors_only and trial.reward is not None and trial.reward <= 0)


def _amount(usd: Decimal | None) -> int | None:
    return None if usd is None else money.from_usd(usd)


def _text(body: BaseModel) -> str:
    return body.model_dump_json(exclude_defaults=True)
