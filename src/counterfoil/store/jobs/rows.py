"""Reads and writes jobs, their trials and their events."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sqlalchemy import ColumnElement, Connection, func, insert, select, update

from counterfoil.store.database import advance
from counterfoil.store.jobs.schema import job_events, job_trials, jobs
from counterfoil.store.rows import select_by_ids

Kind = Literal["agent", "harbor"]
Status = Literal["queued", "running", "succeeded", "failed", "cancelled"]
Absence = Literal["erased", "expired"]

_UNFINISHED = jobs.c.status.in_(("queued", "running"))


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

    @property
    def id(self) -> str:
        return f"trial-{self.number}"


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


def newest_jobs(connection: Connection, limit: int, offset: int, **equal: object) -> tuple[list[Job], int]:
    """Return a page of jobs, newest first, and the total number that match."""
    page = select(jobs).where(*_matching(equal)).order_by(jobs.c.created_us.desc()).limit(limit).offset(offset)
    total = connection.execute(select(func.count()).select_from(jobs).where(*_matching(equal))).scalar_one()
    return [Job(**row) for row in connection.execute(page).mappings()], total


def unfinished_jobs(connection: Connection) -> list[Job]:
    """Return the queued and running jobs, oldest first, without their specs."""
    columns = [column for column in jobs.c if column is not jobs.c.sealed_order]
    query = select(*columns).where(_UNFINISHED).order_by(jobs.c.created_us)
    return [Job(sealed_order=None, **row) for row in connection.execute(query).mappings()]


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
