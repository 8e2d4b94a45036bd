"""Reads and writes jobs, their trials and events, and the trials' short-lived keys with the calls that those made.

Such a call has the job's id as its session id, and its agent id starts with the trial's id.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, Select, Text, cast, delete, func, insert, literal, or_, select, update

from counterfoil.core.loops import LoopGuardMode
from counterfoil.records.log_types import BILLED_TYPES, CORRECTION_TYPES
from counterfoil.records.record import Record
from counterfoil.store.database import Database, advance
from counterfoil.store.jobs.schema import job_events, job_trials, jobs, leases
from counterfoil.store.logs.append import record_from_row
from counterfoil.store.logs.details import DetailsCodec
from counterfoil.store.rows import fetch, joined_sum, select_by_ids, split_sum
from counterfoil.store.schema import RECORD_COLUMNS, SUMS, request_logs, usage_records
from counterfoil.store.usage.totals import count_calls, count_unpriced

Kind = Literal["agent", "harbor"]
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Origin = Literal["plugin", "import"]
Absence = Literal["erased", "expired"]

_UNFINISHED_STATUSES = ("queued", "running")
_UNFINISHED = jobs.c.status.in_(_UNFINISHED_STATUSES)
_RERUN_OF = job_events.c.data["rerun_of"].as_string()  # in a rerun's first event

TOKENS = tuple(name for name in SUMS if name.endswith("_tokens"))
_BATCH_SIZE = 500
_usage, _log = usage_records.c, request_logs.c


@dataclass(frozen=True)
class Job:
    """A row of the `jobs` table: one submitted job and its progress."""

    id: str
    kind: Kind
    workspace_id: int
    member_id: int
    key_id: int
    correlation_id: str
    otel_trace_id: str | None
    idempotency_key: str | None
    fingerprint: str  # of the request
    sealed_order: bytes | None
    task_slug: str | None
    archive_id: str | None
    budget: int | None
    status: Status
    error: str | None
    created_us: int
    started_us: int | None
    cancelled_us: int | None
    finished_us: int | None
    delivery: int  # how often it was put on the queue: 0 until it is admitted. Only the last delivery may write
    heartbeat_us: int
    lost_workers: int
    last_event: int
    shelf: str  # the URL of its artifact store; a stored column, so the name stays
    absence: Absence | None  # why its content is gone
    origin: Origin | None = None  # how a job that runs elsewhere is reported. None for a job of our queue
    planned_trials: int | None = None  # of an external job, whose trials have rows only once they start


@dataclass(frozen=True)
class TrialRow:
    """A row of the `job_trials` table: one attempt by one agent at one task."""

    job_id: str
    number: int
    name: str
    harbor_agent: str
    model: str | None
    task: str
    attempt: int
    status: Status = "queued"
    started_us: int | None = None
    finished_us: int | None = None
    reward: float | None = None
    rewards: dict[str, float] | None = None
    error_type: str | None = None
    error: str | None = None
    sandbox: str | None = None
    stopped_by_budget: bool = False
    clamped: bool = False
    # Only the trials of external jobs have these.
    harbor_trial: str | None = None  # Harbor's name for it
    dataset: str | None = None
    task_checksum: str | None = None
    fault: Literal["agent", "infrastructure", "user"] | None = None  # for its error
    claimed_cost: int | None = None  # the agent's own figure in picodollars, if it was not metered. It is never spend
    cost_unknown: bool | None = None  # it was not metered, and the agent's figure is absent or lacks a step

    @property
    def id(self) -> str:
        return f"trial-{self.number}"

    @property
    def has_result(self) -> bool:
        """Whether it ran to an outcome, and was not merely cut off with its job."""
        return self.sandbox is not None


def lock_jobs(connection: Connection) -> None:
    """Stop others from adding, admitting or changing jobs until the commit. Take this before any other lock."""
    advance(connection, "jobs", by=0)


def add_job(connection: Connection, **values: object) -> Job:
    return Job(**connection.execute(insert(jobs).values(values).returning(jobs)).mappings().one())


def change_job(connection: Connection, job_id: str, **values: object) -> Job:
    statement = update(jobs).where(jobs.c.id == job_id).values(values).returning(jobs)
    return Job(**connection.execute(statement).mappings().one())


def find_job(connection: Connection, **equal: object) -> Job | None:
    row = connection.execute(select(jobs).where(*_matching(equal))).mappings().first()
    return Job(**row) if row else None


def id_starts_with(prefix: str) -> list[ColumnElement[bool]]:
    """Return the conditions that a job's id or its correlation id starts with a text, if there is one."""
    starts = (func.substr(each, 1, len(prefix)) == prefix for each in (jobs.c.id, jobs.c.correlation_id))
    return [or_(*starts)] if prefix else []


def newest_jobs(
    connection: Connection, limit: int, offset: int, prefix: str = "", /, **equal: object
) -> tuple[list[Job], int]:
    """Return a page of jobs, newest first, and the total number that match."""
    conditions = *_matching(equal), *id_starts_with(prefix)
    page = select(jobs).where(*conditions).order_by(jobs.c.created_us.desc()).limit(limit).offset(offset)
    total = connection.execute(select(func.count()).select_from(jobs).where(*conditions)).scalar_one()
    return [Job(**row) for row in connection.execute(page).mappings()], total


def has_unfinished_jobs(connection: Connection) -> bool:
    return bool(fetch(connection, "SELECT 1 FROM jobs WHERE status IN (?, ?) LIMIT 1", *_UNFINISHED_STATUSES))


def unfinished_jobs(connection: Connection, *, is_external: bool = False) -> list[Job]:
    """Return the queued and running jobs of our queue, or else the external ones: oldest first, without their specs."""
    columns = [column for column in jobs.c if column is not jobs.c.sealed_order]
    origin = jobs.c.origin.is_not(None) if is_external else jobs.c.origin.is_(None)
    query = select(*columns).where(_UNFINISHED, origin).order_by(jobs.c.created_us)
    return [Job(sealed_order=None, **row) for row in connection.execute(query).mappings()]


def original_job_id(connection: Connection, job_id: str) -> str:
    """Return the id of the job that a rerun goes back to, or else the job's own."""
    return connection.execute(select(original_id_of(literal(job_id)))).scalar_one()


def original_id_of(job_id: ColumnElement[str]) -> ColumnElement[str]:
    """Return `original_job_id` as SQL."""
    rerun_of = select(_RERUN_OF).where(job_events.c.job_id == job_id, job_events.c.id == 1).scalar_subquery()
    return func.coalesce(rerun_of, job_id)


def rerun_originals(connection: Connection, among: Select[str]) -> Sequence[str]:
    """Return the ids of the jobs that have been rerun, if they or one of their reruns are `among` these."""
    selected = among.subquery()
    query = select(_RERUN_OF).where(job_events.c.id == 1, _RERUN_OF.is_not(None))
    originals = set(connection.scalars(select(original_id_of(selected.c[0]))))
    return [job_id for job_id in connection.scalars(query.distinct()) if job_id in originals]


def with_reruns(connection: Connection, job_id: str, **equal: object) -> list[Job]:
    """Return the original job and all of its reruns, oldest first, given the id of any of them."""
    original = original_job_id(connection, job_id)
    reruns = select(job_events.c.job_id).join(jobs).where(job_events.c.id == 1, original == _RERUN_OF)
    job_ids = [original, *connection.scalars(reruns)]
    query = select(jobs).where(jobs.c.id.in_(job_ids), *_matching(equal)).order_by(jobs.c.created_us)
    return [Job(**row) for row in connection.execute(query).mappings()]


def count_by_status(connection: Connection) -> dict[str, int]:
    return {row[0]: row[1] for row in connection.execute(select(jobs.c.status, func.count()).group_by(jobs.c.status))}


def add_trials(connection: Connection, trials: Sequence[TrialRow]) -> None:
    connection.execute(insert(job_trials), list(map(vars, trials)))


def save_trial(connection: Connection, trial: TrialRow) -> None:
    is_it = (job_trials.c.job_id == trial.job_id) & (job_trials.c.number == trial.number)
    connection.execute(update(job_trials).where(is_it).values(vars(trial)))


def read_trials(connection: Connection, job_id: str) -> list[TrialRow]:
    query = select(job_trials).where(job_trials.c.job_id == job_id).order_by(job_trials.c.number)
    return [TrialRow(**row) for row in connection.execute(query).mappings()]


def find_trial(connection: Connection, job_id: str, harbor_trial: str) -> TrialRow | None:
    query = select(job_trials).filter_by(job_id=job_id, harbor_trial=harbor_trial)
    row = connection.execute(query).mappings().first()
    return TrialRow(**row) if row else None


def trial_named(connection: Connection, job_id: str, name: str) -> TrialRow | None:
    """Return the trial that has this id, such as `trial-3`, or else this name in Harbor."""
    query = select(job_trials).filter_by(job_id=job_id).where("trial-" + cast(job_trials.c.number, Text) == name)
    row = connection.execute(query).mappings().first()
    return TrialRow(**row) if row else find_trial(connection, job_id, name)


def reward_names(connection: Connection, job_id: str) -> set[str]:
    query = select(job_trials.c.rewards).filter_by(job_id=job_id)
    return {name for rewards in connection.scalars(query) for name in rewards or ()}


def count_trials(connection: Connection, job_id: str) -> int:
    """Return the number of a job's trials, which are numbered without gaps."""
    return connection.scalar(select(func.max(job_trials.c.number)).where(job_trials.c.job_id == job_id)) or 0


def next_attempt(connection: Connection, job_id: str, name: str, task: str) -> int:
    last = select(func.max(job_trials.c.attempt)).filter_by(job_id=job_id, name=name, task=task)
    return (connection.scalar(last) or 0) + 1


def name_agent(connection: Connection, job_id: str, harbor_agent: str, model: str | None) -> str:
    """Return an agent's name in a job. Once the job has it with several models, each is renamed AGENT:MODEL."""
    trial = job_trials.c
    same_agent = (trial.job_id == job_id) & (trial.harbor_agent == harbor_agent)
    if not connection.scalar(select(trial.number).where(same_agent, trial.model.is_distinct_from(model)).limit(1)):
        return harbor_agent
    unnamed = update(job_trials).where(same_agent, trial.name == harbor_agent, trial.model.is_not(None))
    connection.execute(unnamed.values(name=trial.name + ":" + trial.model))
    return f"{harbor_agent}:{model}" if model else harbor_agent


def _matching(equal: dict[str, object]) -> list[ColumnElement[bool]]:
    return [jobs.c[name] == value for name, value in equal.items()]


class JobEvent(NamedTuple):
    """A progress event for those who watch a job. A job's events are numbered from 1, in commit order."""

    id: int
    name: str
    data: dict[str, Any]


def add_event(connection: Connection, job_id: str, name: str, data: Mapping[str, object]) -> None:
    numbering = update(jobs).where(jobs.c.id == job_id).values(last_event=jobs.c.last_event + 1)
    number = connection.execute(numbering.returning(jobs.c.last_event)).scalar_one()
    connection.execute(insert(job_events).values(job_id=job_id, id=number, name=name, data=data))


def read_events(connection: Connection, job_id: str, after: int = 0) -> list[JobEvent]:
    event = job_events.c
    query = select(event.id, event.name, event.data).where(event.job_id == job_id, event.id > after)
    return [JobEvent(*row) for row in connection.execute(query.order_by(event.id))]


def read_new_events(connection: Connection, seen: Mapping[str, int]) -> dict[str, list[JobEvent]]:
    """Return each job's new events. `seen` maps a job's id to the last event that the caller has."""
    rows = list(select_by_ids(connection, select(jobs.c.id, jobs.c.last_event), seen))
    return {job_id: read_events(connection, job_id, seen[job_id]) for job_id, last in rows if last > seen[job_id]}


@dataclass(frozen=True)
class Lease:
    """A trial's short-lived key, stored as a hash, with the budgets that apply to it."""

    token_hash: str
    key_id: int  # the submitter's
    job_id: str
    trial_id: str
    correlation_id: str
    job_budget: int | None
    trial_budget: int | None
    expires_us: int
    loop_guard: LoopGuardMode = "off"


def read_leases(connection: Connection) -> list[Lease]:
    return [Lease(*row) for row in connection.execute(select(leases))]


def add_lease(connection: Connection, lease: Lease) -> None:
    advance(connection, "access")
    connection.execute(insert(leases).values(vars(lease)))


def renew_leases(connection: Connection, job_id: str, expires_us: int) -> None:
    advance(connection, "access")
    connection.execute(update(leases).where(leases.c.job_id == job_id).values(expires_us=expires_us))


def end_leases(connection: Connection, job_id: str, trial_id: str | None = None) -> None:
    advance(connection, "access")
    of_trial = [leases.c.trial_id == trial_id] if trial_id else []
    connection.execute(delete(leases).where(leases.c.job_id == job_id, *of_trial))


def usage_by_trial(connection: Connection, job: Job, trial_id: str | None = None) -> dict[str, Counter[str]]:
    """Sum the calls that reached a provider, by trial id. Costs are in picodollars."""
    counts = {
        "requests": count_calls(usage_records),
        "unpriced_requests": count_unpriced(usage_records),
        "estimated_requests": count_calls(usage_records, _usage.cost_source == "estimated"),
        **{name: func.sum(_usage[name]) for name in TOKENS},
    }
    query = select(_usage.agent_id, *split_sum(_usage.cost), *counts.values())
    query = query.where(*_made_by(job, trial_id), _usage.provider.is_not(None)).group_by(_usage.agent_id)
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for agent_id, high, low, *figures in connection.execute(query):
        total = totals[(agent_id or "").partition("/")[0]]
        total.update({name: int(figure or 0) for name, figure in zip(counts, figures, strict=True)})
        total["cost"] += joined_sum(high, low)
    return totals


def read_job_calls(database: Database, job: Job, trial_id: str | None = None) -> Iterator[tuple[int, Record]]:
    """Yield the id and the record of each call, oldest first, including refused calls."""
    query = select(*RECORD_COLUMNS).join(request_logs, _log.id == _usage.id).where(*_made_by(job, trial_id))
    query = query.where(_usage.log_type.not_in(CORRECTION_TYPES))
    codec = DetailsCodec()
    for batch in database.in_order(query, _BATCH_SIZE):
        for row in batch:
            yield row.id, record_from_row(row._mapping, codec.details(row.details))


def _made_by(job: Job, trial_id: str | None) -> tuple[ColumnElement[bool], ...]:
    of_trial = [(_usage.agent_id == trial_id) | _usage.agent_id.startswith(f"{trial_id}/")] if trial_id else []
    # Anyone can name a session, so the key must be the submitter's too.
    return _usage.session_id == job.id, _usage.key_id == job.key_id, _usage.log_type.in_(BILLED_TYPES), *of_trial
