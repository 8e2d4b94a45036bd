"""Takes an admitted job through its phases: credentials, materialize, agent and artifacts."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from counterfoil.core.clock import now_us
from counterfoil.runs.context import WorkerContext, job_logger
from counterfoil.runs.errors import WORKER_LOST, JobHandoff, RunError, as_run_error
from counterfoil.runs.lease import JobLease
from counterfoil.runs.materialize import materialize
from counterfoil.runs.publishing import ArtifactPublisher
from counterfoil.runs.schemas import JobSpec
from counterfoil.runs.status import finish_job
from counterfoil.runs.trials import Trials
from counterfoil.store.jobs.artifacts import JobPurger
from counterfoil.store.jobs.rows import Status, read_events

MAX_LOST_WORKERS = 3


class JobRun:
    """One worker's run of a job. If another worker began the job, it resumes from the stored events and trials."""

    def __init__(self, worker: WorkerContext, lease: JobLease) -> None:
        self._worker = worker
        self._lease = lease
        self._directory = worker.work_dir / lease.job.id
        self._publisher = ArtifactPublisher(worker, lease, self._directory / "job")
        self._trials = Trials(worker, lease, self._publisher)
        self._log = job_logger(lease.job)
        events = lease.write(lambda connection: read_events(connection, lease.job.id))
        self._states = {event.data["phase"]: event.data["state"] for event in events}

    def run(self) -> None:
        self._log.info("The job starts." if len(self._states) == 1 else "The job resumes.")
        failure = self._try_work()
        self._trials.cancel_unfinished()
        status, error = self._final_status(failure)  # this goes into the ledger, so a later cancellation is too late
        try:
            self._publish(status, error)
            shutil.rmtree(self._directory, onerror=lambda _, path, __: self._log.warning("%r cannot be removed.", path))
        except RunError as save_error:
            self._log.warning("The artifacts were not saved, and stay in %s.", self._directory)
            status = "cancelled" if status == "cancelled" else "failed"
            error = self._worker.sanitize_error(f"{error or ''} The artifacts were not saved. {save_error}".strip())
        job = self._lease.write(lambda connection: finish_job(connection, self._lease.job.id, status, error))
        self._log.info("The job has ended: %s.", job.status)
        if job.absence:
            JobPurger(self._worker.context.database, self._worker.context.data_dir).purge_marked()

    def _try_work(self) -> RunError | None:
        try:
            self._recover()
            if not self._trials.have_all_ended():  # otherwise skip the key and the archive, which may have expired
                self._work()
            self._trials.raise_for_failures()
        except JobHandoff:
            raise
        except Exception as raised:  # noqa: BLE001 - whatever ends a job, its artifacts are saved and `done` is sent
            return as_run_error(raised)
        return None

    def _work(self) -> None:
        with self._phase("credentials") as details:
            spec = self._load_spec()
            details["model_key_leased"] = any(agent.protocols for agent in spec.agents)
        with self._phase("materialize"):
            tasks = materialize(self._worker, self._lease, spec, self._directory / f"tasks-{self._lease.job.delivery}")
            self._trials.plan(spec, list(tasks))
        self._trials.run(spec, tasks)

    def _recover(self) -> None:
        self._publisher.mask_leftovers()
        for phase, state in self._states.items():
            if state == "started" and phase != "agent":
                self._lease.emit(phase, "failed", error_type=WORKER_LOST)
        self._trials.recover()
        if self._lease.job.lost_workers >= MAX_LOST_WORKERS:
            raise RunError(WORKER_LOST, f"{MAX_LOST_WORKERS} workers were lost while they ran this job.")

    def _load_spec(self) -> JobSpec:
        """Return the job's spec, or raise RunError if the key that submitted it is no longer valid."""
        job, access_cache = self._lease.job, self._worker.access_cache
        self._lease.check()
        self._lease.with_retry(access_cache.refresh)
        principal = access_cache.principals.by_key_id.get(job.key_id)
        if not principal or not principal.key.is_active or (principal.key.expires_us or 2**62) <= now_us():
            raise RunError("KeyLapsed", "The key that submitted this job was revoked or stopped, or has expired.")
        assert job.sealed_order is not None  # it is stored until the job has ended
        return JobSpec.unsealed(job.sealed_order, self._worker.secret)

    def _publish(self, status: Status, error: str | None) -> None:
        with self._phase("artifacts", after_failure=status != "succeeded"):
            if self._lease.job.lost_workers > MAX_LOST_WORKERS:
                raise RunError(WORKER_LOST, "A worker was lost while saving them.")
            self._publisher.finish(replace(self._lease.job, status=status, error=error, finished_us=now_us()))

    def _final_status(self, failure: RunError | None) -> tuple[Status, str | None]:
        if self._lease.job.cancelled_us:
            return "cancelled", None
        return ("failed", self._worker.sanitize_error(str(failure))) if failure else ("succeeded", None)

    @contextmanager
    def _phase(self, name: str, **details: object) -> Iterator[dict[str, object]]:
        """Emit a phase's start and end events, unless it finished before. The yielded dict joins the end event."""
        is_new, started = self._states.get(name) != "finished", time.monotonic()
        if is_new:
            self._lease.emit(name, "started", **details)
        try:
            yield details
        except JobHandoff:
            raise
        except Exception as raised:
            error = as_run_error(raised)
            self._log.info("The phase %s failed: %s.", name, error.error_type)
            self._lease.emit(name, "failed", **details, error_type=error.error_type)
            raise error from raised
        if is_new:
            self._lease.emit(name, "finished", **details, duration_ms=round((time.monotonic() - started) * 1000))
