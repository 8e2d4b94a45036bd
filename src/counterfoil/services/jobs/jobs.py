"""Finding, listing and cancelling the jobs that a caller may see."""

from counterfoil.clock import now_us
from counterfoil.errors import HttpError
from counterfoil.services import scope
from counterfoil.services.desk import Desk
from counterfoil.services.jobs import history
from counterfoil.services.jobs.shapes import JobQuery
from counterfoil.services.jobs.views import status_of
from counterfoil.store.database import Connection
from counterfoil.store.jobs.leases import end_leases
from counterfoil.store.jobs.removal import JobRemoval
from counterfoil.store.jobs.rows import Job, Kind, change_job, find_job, lock_jobs, newest_jobs
from counterfoil.wire.jsontext import JsonObject


class JobService:
    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    def find(self, job_id: str) -> Job:
        with self._desk.database.read() as connection:
            return self._find(connection, job_id)

    def status(self, job_id: str) -> JsonObject:
        with self._desk.database.snapshot() as connection:
            return status_of(connection, self._find(connection, job_id))

    def listing(self, query: JobQuery, kind: Kind | None = None, job_id: str | None = None) -> JsonObject:
        wanted = {"id": job_id, "kind": kind, "status": query.status, "correlation_id": query.correlation_id}
        equal = {name: value for name, value in wanted.items() if value} | scope.own(self._desk.caller)
        with self._desk.database.snapshot() as connection:
            jobs, total = newest_jobs(connection, query.page_size, (query.page - 1) * query.page_size, **equal)
            items = [status_of(connection, job, with_trials=False) for job in jobs]
        return {"items": items, "total": total, "page": query.page, "page_size": query.page_size}

    def cancel(self, job_id: str) -> JsonObject:
        """Its keys stop at once. A job that is running then saves its artifacts, and ends."""
        with self._desk.database.write() as connection:
            lock_jobs(connection)
            job = self._find(connection, job_id)
            if job.status in ("succeeded", "failed"):
                raise HttpError(409, "job_ended", f"The job has {job.status} already.")
            if job.cancelled_us is None:
                self._cancel(connection, job)
        self._desk.on_change()
        JobRemoval(self._desk.database, self._desk.data_dir).carry_out()
        return self.status(job_id)

    def _cancel(self, connection: Connection, job: Job) -> None:
        change_job(connection, job.id, cancelled_us=now_us())
        end_leases(connection, job.id)
        if job.status == "queued":
            history.tell(connection, job.id, "admission", "failed", error_type=history.CANCELLED)
            history.finish(connection, job.id, "cancelled", None)
        history.audit(self._desk, connection, job, "cancel")

    def _find(self, connection: Connection, job_id: str) -> Job:
        if job := job_id.isprintable() and find_job(connection, id=job_id, **scope.own(self._desk.caller)):
            return job
        raise HttpError(404, "job_not_found", "There is no job with that id.")
