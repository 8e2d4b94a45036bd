"""Queues waiting jobs when their workspace's quota allows it, and requeues jobs whose worker is lost.

It never runs an external job, and only ends one that was cancelled or abandoned. The code that runs or ends a job
is imported for the first one, since many servers never get any.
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
from counterfoil.runs.lease import JobLease
from counterfoil.store.access.directory import read_quotas
from counterfoil.store.database import Database
from counterfoil.store.jobs.rows import (
    Job,
    change_job,
    end_leases,
    find_job,
    has_unfinished_jobs,
    lock_jobs,
    unfinished_jobs,
)

if TYPE_CHECKING:
    from counterfoil.runs.queue import Queue

logger = logging.getLogger(__name__)

HANDED_OVER = 0  # the heartbeat time of a job whose worker shut down cleanly
_INTERVAL_SECONDS = 1
_SHUTDOWN_SECONDS = 8


class Dispatcher:
    """A background thread that queues jobs. Every server and worker runs one, and any of them can do all the work."""

    def __init__(self, worker: WorkerContext, *, is_worker: bool) -> None:
        self._worker = worker
        self._is_worker = is_worker
        self._queue: Queue | None = None
        self._running: set[tuple[str, int]] = set()  # the deliveries that this process is working on
        self._due, self.closing = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._dispatch_loop, name="dispatch", daemon=True)
        self._grace_until = 0.0
        self.start, self.wake = self._thread.start, self._due.set

    def open_queue(self) -> "Queue":
        """Return the queue, opening it on first use. DBOS takes seconds to import, so a server waits for a job."""
        if self._queue is None:
            from counterfoil.runs.queue import Queue

            database, settings = self._worker.context.database, self._worker.settings
            self._queue = Queue(database, self._work, settings.jobs_per_worker, is_worker=self._is_worker)
        return self._queue

    def begin_shutdown(self) -> None:
        """Start handing this process's jobs over to other workers."""
        self.closing.set()
        self._due.set()

    def close(self) -> None:
        self.begin_shutdown()
        deadline = time.monotonic() + _SHUTDOWN_SECONDS
        self._thread.join(_SHUTDOWN_SECONDS)
        while self._running and time.monotonic() < deadline:
            time.sleep(0.05)
        if self._queue:
            self._queue.close()

    def _dispatch_loop(self) -> None:
        is_failing = False
        while not self.closing.is_set():
            self._due.clear()
            try:
                self._dispatch()
                is_failing = False
            except Exception as error:  # noqa: BLE001 - if this thread ended, jobs would wait for ever
                # Workers may be unable to write heartbeats too. The access cache logs database outages.
                self._grace_until = time.monotonic() + self._worker.settings.worker_timeout_seconds
                if not (is_failing or isinstance(error, StoreUnavailable)):
                    logger.error("Jobs cannot be queued, so they are waiting:\n%s", stack_trace(error))
                is_failing = True
            self._due.wait(_INTERVAL_SECONDS)

    def _dispatch(self) -> None:
        database, settings = self._worker.context.database, self._worker.settings
        with database.read() as connection:
            if not has_unfinished_jobs(connection):
                return
            unfinished, external = unfinished_jobs(connection), unfinished_jobs(connection, is_external=True)
        if external and time.monotonic() >= self._grace_until:
            from counterfoil.runs.external.jobs import end_if_abandoned

            for job in external:
                end_if_abandoned(self._worker, job, self.closing)
        if not unfinished:
            return
        queue = self.open_queue()
        admitted = admit(database, unfinished, settings.workspace_quota)
        for job in admitted:
            queue.put(job)
        timed_out = list(filter(self._has_timed_out, unfinished))
        lost = timed_out and queue.not_waiting(timed_out)
        for job in lost:
            if requeued := requeue(database, job):
                job_logger(job).info("Its worker is gone, so the job is queued again.")
                queue.put(requeued)
        if admitted or lost:
            queue.delete_finished(lost)

    def _has_timed_out(self, job: Job) -> bool:
        if not job.delivery or (job.id, job.delivery) in self._running or time.monotonic() < self._grace_until:
            return False
        return now_us() - job.heartbeat_us > self._worker.settings.worker_timeout_seconds * 1e6

    def _work(self, job_id: str, delivery: int) -> None:
        """Run one delivery on a queue thread. A job left unfinished stops its heartbeats, and is requeued."""
        self._running.add((job_id, delivery))
        try:
            if not self.closing.is_set() and (lease := JobLease.acquire(self._worker, job_id, delivery, self.closing)):
                self._run(lease)
        except JobHandoff:
            logger.info("Another worker has taken %s over.", job_id)
        except Exception as error:  # noqa: BLE001 - DBOS would store its text
            logger.error("Work on %s failed unexpectedly:\n%s", job_id, stack_trace(error))
        finally:
            self._running.discard((job_id, delivery))
            self.wake()

    def _run(self, lease: JobLease) -> None:
        from counterfoil.runs.job import JobRun

        try:
            with lease.kept_alive():
                JobRun(self._worker, lease).run()
        except JobHandoff:
            lease.write(lambda connection: change_job(connection, lease.job.id, heartbeat_us=HANDED_OVER))
            job_logger(lease.job).info("The job is left for the next worker.")


def admit(database: Database, seen: Sequence[Job], default_quota: int) -> list[Job]:
    """Admit the waiting jobs that fit their quota, and return them. Takes no lock if none of `seen` fits."""
    with database.read() as connection:
        quotas = read_quotas(connection, default_quota)
    if not any(_within_quota(seen, quotas)):
        return []
    with database.write() as connection:
        lock_jobs(connection)
        admitted = _within_quota(unfinished_jobs(connection), read_quotas(connection, default_quota))
        return [change_job(connection, job.id, delivery=1, heartbeat_us=now_us()) for job in admitted]


def requeue(database: Database, job: Job) -> Job | None:
    """Take a job from a lost worker, ending its keys and writes. Return None if the worker turns out to be alive."""
    with database.write() as connection:
        lock_jobs(connection)
        if not find_job(connection, id=job.id, heartbeat_us=job.heartbeat_us, delivery=job.delivery, finished_us=None):
            return None
        end_leases(connection, job.id)
        lost = job.lost_workers + (job.status == "running" and job.heartbeat_us != HANDED_OVER)
        return change_job(connection, job.id, delivery=job.delivery + 1, heartbeat_us=now_us(), lost_workers=lost)


def _within_quota(unfinished: Sequence[Job], quotas: dict[int, int]) -> Iterator[Job]:
    active = Counter(job.workspace_id for job in unfinished if job.delivery)
    for job in unfinished:
        if not job.delivery and active[job.workspace_id] < quotas[job.workspace_id]:
            active[job.workspace_id] += 1
            yield job
