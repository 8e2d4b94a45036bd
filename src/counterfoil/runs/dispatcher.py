"""Which jobs go on the queue: those that their workspace has room for, and those whose worker is lost.

Keeps jobs moving. Every server and every worker has one, and any of them can stand in for the others.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from counterfoil.core.clock import now_us
from counterfoil.core.errors import StoreUnavailable, stack_trace
from counterfoil.runs.context import WorkerContext, job_logger
from counterfoil.runs.errors import JobHandoff
from counterfoil.runs.job import JobRun
from counterfoil.runs.lease import JobLease
from counterfoil.store.access.directory import read_quotas
from counterfoil.store.database import Database
from counterfoil.store.jobs.rows import Job, change_job, find_job, lock_jobs, unfinished_jobs
from counterfoil.store.jobs.trial_keys import end_leases

logger = logging.getLogger(__name__)

HANDED_OVER = 0  # as a heartbeat: its worker left in good order


def admit(database: Database, seen: Sequence[Job], default_quota: int) -> list[Job]:
    """`seen` spares the lock while nothing can be admitted."""
    with database.read() as connection:
        quotas = read_quotas(connection, default_quota)
    if not any(_with_room(seen, quotas)):
        return []
    with database.write() as connection:
        lock_jobs(connection)
        admitted = _with_room(unfinished_jobs(connection), read_quotas(connection, default_quota))
        return [change_job(connection, job.id, delivery=1, heartbeat_us=now_us()) for job in admitted]


def requeue(database: Database, job: Job) -> Job | None:
    """From a silent worker, whose keys and writes stop here. None if it has been heard from after all."""
    with database.write() as connection:
        lock_jobs(connection)
        if not find_job(connection, id=job.id, heartbeat_us=job.heartbeat_us, delivery=job.delivery, finished_us=None):
            return None
        end_leases(connection, job.id)
        lost = job.lost_workers + (job.status == "running" and job.heartbeat_us != HANDED_OVER)
        return change_job(connection, job.id, delivery=job.delivery + 1, heartbeat_us=now_us(), lost_workers=lost)


def _with_room(unfinished: Sequence[Job], quotas: dict[int, int]) -> Iterator[Job]:
    taken = Counter(job.workspace_id for job in unfinished if job.delivery)
    for job in unfinished:
        if not job.delivery and taken[job.workspace_id] < quotas[job.workspace_id]:
            taken[job.workspace_id] += 1
            yield job


if TYPE_CHECKING:
    from counterfoil.runs.queue import Queue


_ROUND_SECONDS = 1
_LEAVING_SECONDS = 8


class Dispatcher:
    def __init__(self, worker: WorkerContext, *, is_worker: bool) -> None:
        self._worker = worker
        self._is_worker = is_worker
        self._queue: Queue | None = None
        self._here: set[tuple[str, int]] = set()  # the deliveries that this process is working on
        self._due, self._leaving = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._keep_dispatching, name="dispatch", daemon=True)
        self._blameless_until = 0.0
        self.start, self.wake = self._thread.start, self._due.set

    def open_queue(self) -> "Queue":
        """DBOS takes seconds to import, so a server leaves this until it has a job."""
        if self._queue is None:
            from counterfoil.runs.queue import Queue

            url, settings = self._worker.context.database.queue_url, self._worker.settings
            self._queue = Queue(url, self._work, settings.jobs_per_worker, is_worker=self._is_worker)
        return self._queue

    def begin_shutdown(self) -> None:
        """Starts to hand this process's jobs over."""
        self._leaving.set()
        self._due.set()

    def close(self) -> None:
        self.begin_shutdown()
        deadline = time.monotonic() + _LEAVING_SECONDS
        self._thread.join(_LEAVING_SECONDS)
        while self._here and time.monotonic() < deadline:
            time.sleep(0.05)
        if self._queue:
            self._queue.close()

    def _keep_dispatching(self) -> None:
        is_failing = False
        while not self._leaving.is_set():
            self._due.clear()
            try:
                self._dispatch()
                is_failing = False
            except Exception as error:  # noqa: BLE001 - if this thread ended, jobs would wait for ever
                # No worker could have been heard meanwhile. The keyring reports an outage of the database.
                self._blameless_until = time.monotonic() + self._worker.settings.worker_timeout_seconds
                if not (is_failing or isinstance(error, StoreUnavailable)):
                    logger.error("Jobs cannot be queued, and wait:\n%s", stack_trace(error))
                is_failing = True
            self._due.wait(_ROUND_SECONDS)

    def _dispatch(self) -> None:
        database, settings = self._worker.context.database, self._worker.settings
        with database.read() as connection:
            if not (unfinished := unfinished_jobs(connection)):
                return
        queue = self.open_queue()
        admitted = admit(database, unfinished, settings.workspace_quota)
        for job in admitted:
            queue.put(job)
        silent = list(filter(self._is_silent, unfinished))
        lost = silent and queue.not_waiting(silent)
        for job in lost:
            if again := requeue(database, job):
                job_logger(job).info("Its worker is gone, so the job is queued again.")
                queue.put(again)
        if admitted or lost:
            queue.forget(lost)

    def _is_silent(self, job: Job) -> bool:
        if not job.delivery or (job.id, job.delivery) in self._here or time.monotonic() < self._blameless_until:
            return False
        return now_us() - job.heartbeat_us > self._worker.settings.worker_timeout_seconds * 1e6

    def _work(self, job_id: str, delivery: int) -> None:
        """On a thread of the queue's. However this ends, a job that is left unfinished falls silent and comes back."""
        self._here.add((job_id, delivery))
        try:
            if not self._leaving.is_set() and (claim := JobLease.take(self._worker, job_id, delivery, self._leaving)):
                self._run(claim)
        except JobHandoff:
            logger.info("Another worker has taken %s over.", job_id)
        except Exception as error:  # noqa: BLE001 - DBOS would store its text
            logger.error("The work on %s broke off:\n%s", job_id, stack_trace(error))
        finally:
            self._here.discard((job_id, delivery))
            self.wake()

    def _run(self, claim: JobLease) -> None:
        try:
            with claim.kept_alive():
                JobRun(self._worker, claim).run()
        except JobHandoff:
            claim.write(lambda connection: change_job(connection, claim.job.id, heartbeat_us=HANDED_OVER))
            job_logger(claim.job).info("The job is left for the next worker.")
