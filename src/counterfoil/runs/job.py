"""The way of a job, from its admission: credentials, materialize, agent, artifacts."""

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from counterfoil.core.clock import now_us
from counterfoil.runs import status as history
from counterfoil.runs.context import WorkerContext, job_logger
from counterfoil.runs.errors import WORKER_LOST, JobHandoff, RunError, as_run_error
from counterfoil.runs.lease import JobLease
from counterfoil.runs.materialize import materialize
from counterfoil.runs.publishing import ArtifactPublisher
from counterfoil.runs.spec import JobSpec
from counterfoil.runs.trials import Trials
from counterfoil.store.jobs.purge import JobPurger
from counterfoil.store.jobs.rows import Status, read_events

MAX_LOST_WORKERS = 3


class JobRun:
    """A job that another worker began goes on from where its events and its trials say that it stood."""

    def __init__(self, worker: WorkerContext, claim: JobLease) -> None:
        self._worker = worker
        self._claim = claim
        self._folder = worker.folder / claim.job.id
        self._publishing = ArtifactPublisher(worker, claim, self._folder / "job")
        self._trials = Trials(worker, claim, self._publishing)
        self._log = job_logger(claim.job)
        events = claim.write(lambda connection: read_events(connection, claim.job.id))
        self._states = {event.data["phase"]: event.data["state"] for event in events}

    def run(self) -> None:
        self._log.info("The job starts." if len(self._states) == 1 else "The job resumes.")
        failure = self._failure_of_work()
        self._trials.call_off_the_rest()
        status, error = self._ending(failure)  # the ledger will vouch for it, so a cancellation after this is too late
        try:
            self._publish(status, error)
            shutil.rmtree(self._folder, onerror=lambda _, path, __: self._log.warning("%r cannot be removed.", path))
        except RunError as unsaved:
            self._log.warning("The artifacts were not saved, and stay in %s.", self._folder)
            status = "cancelled" if status == "cancelled" else "failed"
            error = self._worker.storable(f"{error or ''} The artifacts were not saved. {unsaved}".strip())
        job = self._claim.write(lambda connection: history.finish(connection, self._claim.job.id, status, error))
        self._log.info("The job has ended: %s.", job.status)
        if job.absence:
            JobPurger(self._worker.context.database, self._worker.context.data_dir).purge_marked()

    def _failure_of_work(self) -> RunError | None:
        try:
            self._take_stock()
            if not self._trials.have_all_ended():  # else it needs no key and no archive, which may both have lapsed
                self._work()
            self._trials.raise_for_failures()
        except JobHandoff:
            raise
        except Exception as raised:  # noqa: BLE001 - whatever ends a job, it gets its artifacts and its `done`
            return as_run_error(raised)
        return None

    def _work(self) -> None:
        with self._phase("credentials") as findings:
            order = self._order()
            findings["model_key_leased"] = any(agent.protocols for agent in order.agents)
        with self._phase("materialize"):
            tasks = materialize(self._worker, self._claim, order, self._folder / f"tasks-{self._claim.job.delivery}")
            self._trials.plan(order, list(tasks))
        self._trials.run(order, tasks)

    def _take_stock(self) -> None:
        self._publishing.mask_leftovers()
        for phase, state in self._states.items():
            if state == "started" and phase != "agent":
                self._claim.tell(phase, "failed", error_type=WORKER_LOST)
        self._trials.recover()
        if self._claim.job.lost_workers >= MAX_LOST_WORKERS:
            raise RunError(WORKER_LOST, f"{MAX_LOST_WORKERS} workers were lost while they ran this job.")

    def _order(self) -> JobSpec:
        """If its submitter may still have it run."""
        job, access_cache = self._claim.job, self._worker.access_cache
        self._claim.check()
        self._claim.with_retry(access_cache.refresh)
        principal = access_cache.principals.by_key_id.get(job.key_id)
        if not principal or not principal.key.is_active or (principal.key.expires_us or 2**62) <= now_us():
            raise RunError("KeyLapsed", "The key that submitted this job was revoked or stopped, or has expired.")
        assert job.sealed_order is not None  # it is kept until the job has ended
        return JobSpec.unsealed(job.sealed_order, self._worker.secret)

    def _publish(self, status: Status, error: str | None) -> None:
        with self._phase("artifacts", after_failure=status != "succeeded"):
            if self._claim.job.lost_workers > MAX_LOST_WORKERS:
                raise RunError(WORKER_LOST, "A worker was lost while it saved them.")
            self._publishing.finish(replace(self._claim.job, status=status, error=error, finished_us=now_us()))

    def _ending(self, failure: RunError | None) -> tuple[Status, str | None]:
        if self._claim.job.cancelled_us:
            return "cancelled", None
        return ("failed", self._worker.storable(str(failure))) if failure else ("succeeded", None)

    @contextmanager
    def _phase(self, name: str, **details: object) -> Iterator[dict[str, object]]:
        """What is put in the dictionary is told at its end. A phase that is done over is not told again."""
        is_news, began = self._states.get(name) != "finished", time.monotonic()
        if is_news:
            self._claim.tell(name, "started", **details)
        try:
            yield details
        except JobHandoff:
            raise
        except Exception as raised:
            error = as_run_error(raised)
            self._log.info("The phase %s failed: %s.", name, error.error_type)
            self._claim.tell(name, "failed", **details, error_type=error.error_type)
            raise error from raised
        if is_news:
            self._claim.tell(name, "finished", **details, duration_ms=round((time.monotonic() - began) * 1000))
