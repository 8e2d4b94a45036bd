"""The short-lived keys of trials. Of each, only the hash is kept."""

from dataclasses import dataclass

from sqlalchemy import Connection, delete, insert, select, update

from counterfoil.store.database import advance
from counterfoil.store.jobs.schema import leases


@dataclass(frozen=True)
class Lease:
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
