"""Deletes the user content of jobs: their specs, errors, artifacts and uploaded archives."""

import shutil
from pathlib import Path

from sqlalchemy import ColumnElement, delete, select, update

from counterfoil.store.database import Database
from counterfoil.store.jobs.artifacts import ArtifactStore
from counterfoil.store.jobs.rows import Absence, lock_jobs
from counterfoil.store.jobs.schema import archives, job_trials, jobs
from counterfoil.store.schema import usage_records

WORK_DIR = "runs"  # in the data directory
_ENDED = jobs.c.finished_us.is_not(None)


class JobPurger:
    """Erases and expires jobs. It marks them first, and deletes their content once they have ended."""

    def __init__(self, database: Database, data_dir: Path) -> None:
        self._database = database
        self._data_dir = data_dir

    def erase(self, request_id: str | None, run_id: str | None, member_id: int | None) -> int:
        """Erase the jobs of a call, a run or a member, and return their number. Artifacts repeat the calls' content."""
        chosen: ColumnElement[bool]
        if request_id is not None:
            call = usage_records.c
            its_job = (call.session_id == jobs.c.id) & (call.key_id == jobs.c.key_id)
            chosen = select(call.id).where(call.request_id == request_id, its_job).exists()
        elif run_id is not None:
            chosen = (jobs.c.id == run_id) | (jobs.c.correlation_id == run_id)
        else:
            chosen = jobs.c.member_id == member_id
        erased = self._mark(chosen, "erased")
        if member_id is not None:
            self._drop_archives(archives.c.member_id == member_id)
        return erased

    def expire_content(self, before_us: int) -> int:
        return self._mark(jobs.c.finished_us < before_us, "expired")

    def expire_archives(self, before_us: int) -> None:
        self._drop_archives(archives.c.used_us < before_us)

    def expire(self, before_us: int) -> int:
        """Delete old jobs by their submission time, so that none outlives the rows from which its cost is read."""
        is_old = _ENDED & (jobs.c.created_us < before_us)
        self._mark(is_old, "expired")
        with self._database.write() as connection:
            return connection.execute(delete(jobs).where(is_old, jobs.c.sealed_order.is_(None))).rowcount

    def purge_marked(self) -> None:
        """Delete the content of marked jobs that have ended. The spec goes last, so an interrupted purge is resumed."""
        is_due = _ENDED & jobs.c.absence.is_not(None) & jobs.c.sealed_order.is_not(None)
        with self._database.read() as connection:
            due = connection.execute(select(*jobs.c["id", "shelf", "archive_id", "absence"]).where(is_due)).all()
        for job_id, artifact_store, archive_id, absence in due:
            ArtifactStore(artifact_store, self._data_dir).remove(job_id)
            if (left_by_a_crash := self._data_dir / WORK_DIR / job_id).exists():
                shutil.rmtree(left_by_a_crash)
            if archive_id and absence == "erased":
                self._drop_archives(archives.c.id == archive_id)
            with self._database.write() as connection:
                connection.execute(update(job_trials).where(job_trials.c.job_id == job_id).values(error=None))
                connection.execute(update(jobs).where(jobs.c.id == job_id).values(sealed_order=None, error=None))

    def _mark(self, chosen: ColumnElement[bool], absence: Absence) -> int:
        with self._database.write() as connection:
            lock_jobs(connection)
            marked = connection.execute(update(jobs).where(chosen, jobs.c.absence.is_(None)).values(absence=absence))
        self.purge_marked()
        return marked.rowcount

    def _drop_archives(self, chosen: ColumnElement[bool]) -> None:
        is_needed = select(jobs.c.id).where(jobs.c.archive_id == archives.c.id, ~_ENDED).exists()
        with self._database.read() as connection:
            unneeded = connection.execute(select(*archives.c["id", "shelf"]).where(chosen, ~is_needed)).all()
        for archive_id, artifact_store in unneeded:
            ArtifactStore(artifact_store, self._data_dir).remove(archive_id)
            with self._database.write() as connection:
                connection.execute(delete(archives).where(archives.c.id == archive_id))
