"""Stores the short-lived keys of trials, and finds the model calls that were made with them.

Such a call has the job's id as its session id, and its agent id starts with the trial's id.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from sqlalchemy import ColumnElement, Connection, case, delete, func, insert, select, update

from counterfoil.records.log_types import BILLED_TYPES
from counterfoil.records.record import Record
from counterfoil.store.database import Database, advance
from counterfoil.store.jobs.rows import Job
from counterfoil.store.jobs.schema import leases
from counterfoil.store.logs.append import record_from_row
from counterfoil.store.logs.details import DetailsCodec
from counterfoil.store.rows import joined_sum, split_sum
from counterfoil.store.schema import RECORD_COLUMNS, SUMS, request_logs, usage_records

TOKENS = tuple(name for name in SUMS if name.endswith("_tokens"))
_BATCH_SIZE = 500
_usage, _log = usage_records.c, request_logs.c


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


def usage_by_trial(connection: Connection, job: Job) -> dict[str, Counter[str]]:
    """Sum the calls that reached a provider, by trial id. Costs are in picodollars."""
    counts = {
        "requests": func.count(),
        "unpriced_requests": func.count() - func.count(_usage.cost),
        "estimated_requests": func.sum(case((_usage.cost_source == "estimated", 1), else_=0)),
        **{name: func.sum(_usage[name]) for name in TOKENS},
    }
    query = select(_usage.agent_id, *split_sum(_usage.cost), *counts.values())
    query = query.where(*_made_by(job), _usage.provider.is_not(None)).group_by(_usage.agent_id)
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for agent_id, high, low, *figures in connection.execute(query):
        total = totals[(agent_id or "").partition("/")[0]]
        total.update({name: int(figure or 0) for name, figure in zip(counts, figures, strict=True)})
        total["cost"] += joined_sum(high, low)
    return totals


def read_job_calls(database: Database, job: Job, trial_id: str | None = None) -> Iterator[tuple[int, Record]]:
    """Yield the id and the record of each call, oldest first, including refused calls."""
    query = select(*RECORD_COLUMNS).join(request_logs, _log.id == _usage.id).where(*_made_by(job))
    if trial_id:
        query = query.where((_usage.agent_id == trial_id) | _usage.agent_id.startswith(f"{trial_id}/"))
    codec = DetailsCodec()
    for batch in database.in_order(query, _BATCH_SIZE):
        for row in batch:
            yield row.id, record_from_row(row._mapping, codec.details(row.details))


def _made_by(job: Job) -> tuple[ColumnElement[bool], ...]:
    # Anyone can name a session, so the key must be the submitter's too.
    return _usage.session_id == job.id, _usage.key_id == job.key_id, _usage.log_type.in_(BILLED_TYPES)
