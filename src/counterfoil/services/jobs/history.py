"""What is written down as a job goes: its events, and its audit rows."""

from counterfoil.access.audit import Verb
from counterfoil.clock import now_us
from counterfoil.ids import trace_id_for
from counterfoil.records.record import Labels
from counterfoil.services.desk import Desk
from counterfoil.services.jobs.views import timings
from counterfoil.store.append import append
from counterfoil.store.database import Connection
from counterfoil.store.jobs.events import add_event
from counterfoil.store.jobs.rows import Job, Status, change_job, trials_of

CANCELLED = "Cancelled"  # as the type of an error


def tell(connection: Connection, job_id: str, phase: str, state: str, /, **details: object) -> None:
    """Watchers get the details, so an error's own text is never among them."""
    add_event(connection, job_id, "phase", {"event": "phase", "phase": phase, "state": state, **details})


def finish(connection: Connection, job_id: str, status: Status, error: str | None) -> Job:
    job = change_job(connection, job_id, status=status, error=error, finished_us=now_us())
    ending = {"job_id": job_id, "status": status, "timings": timings(job, trials_of(connection, job_id))}
    add_event(connection, job_id, "done", ending)
    return job


def audit(desk: Desk, connection: Connection, job: Job, verb: Verb, /, **details: object) -> str:
    """Gives the row's id. `details` are not masked, so they hold no user's text."""
    record = desk.scribe.done(desk.caller, "job", verb, job.id, {"correlation_id": job.correlation_id})
    record.metadata |= details
    # It stands apart from the run, so that the run's rows are its calls alone.
    record.labels = Labels(record.request_id, trace_id_for(record.request_id))
    append(connection, [record])
    return record.request_id
