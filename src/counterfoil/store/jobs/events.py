"""What watchers are told. A job's events are numbered from 1, in the order of their commits."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from sqlalchemy import Connection, insert, select, update

from counterfoil.store.jobs.schema import job_events, jobs
from counterfoil.store.rows import in_lots


class JobEvent(NamedTuple):
    id: int
    name: str
    data: dict[str, Any]


def add_event(connection: Connection, job_id: str, name: str, data: Mapping[str, object]) -> None:
    numbering = update(jobs).where(jobs.c.id == job_id).values(last_event=jobs.c.last_event + 1)
    number = connection.execute(numbering.returning(jobs.c.last_event)).scalar_one()
    connection.execute(insert(job_events).values(job_id=job_id, id=number, name=name, data=data))


def events_of(connection: Connection, job_id: str, after: int = 0) -> list[JobEvent]:
    event = job_events.c
    query = select(event.id, event.name, event.data).where(event.job_id == job_id, event.id > after)
    return [JobEvent(*row) for row in connection.execute(query.order_by(event.id))]


def news(connection: Connection, seen: Mapping[str, int]) -> dict[str, list[JobEvent]]:
    """For each of these jobs, the events after the one that was seen."""
    latest = select(jobs.c.id, jobs.c.last_event)
    rows = [row for lot in in_lots(list(seen)) for row in connection.execute(latest.where(jobs.c.id.in_(lot)))]
    return {job_id: events_of(connection, job_id, seen[job_id]) for job_id, last in rows if last > seen[job_id]}
