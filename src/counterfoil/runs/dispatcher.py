"""Keeps jobs moving. Every server and every worker has one, and any of them can stand in for the others."""

import logging
import threading
import time
from typing import TYPE_CHECKING

from counterfoil.clock import now_us
from counterfoil.errors import StoreUnavailable, stack_trace
from counterfoil.runs.admission import HANDED_OVER, admit, take_back
from counterfoil.runs.claim import Claim
from counterfoil.runs.errors import Handover
from counterfoil.runs.job import JobRun
from counterfoil.runs.workshop import Workshop, logger_of
from counterfoil.store.jobs.rows import Job, change_job, unfinished_jobs

if TYPE_CHECKING:
    from counterfoil.runs.queue import Queue

logger = logging.getLogger(__name__)

_ROUND_SECONDS = 1
_LEAVING_SECONDS = 8


class Dispatcher:
    def __init__(self, shop: Workshop, *, is_worker: bool) -> None:
        self._shop = shop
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

            url, settings = self._shop.desk.database.queue_url, self._shop.settings
            self._queue = Queue(url, self._work, settings.jobs_per_worker, is_worker=self._is_worker)
        return self._queue

    def leave(self) -> None:
        """Starts to hand this process's jobs over."""
        self._leaving.set()
        self._due.set()

    def close(self) -> None:
        self.leave()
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
                self._blameless_until = time.monotonic() + self._shop.settings.worker_timeout_seconds
                if not (is_failing or isinstance(error, StoreUnavailable)):
                    logger.error("Jobs cannot be queued, and wait:\n%s", stack_trace(error))
                is_failing = True
            self._due.wait(_ROUND_SECONDS)

    def _dispatch(self) -> None:
        database, settings = self._shop.desk.database, self._shop.settings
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
            if again := take_back(database, job):
                logger_of(job).info("Its worker is gone, so the job is queued again.")
                queue.put(again)
        if admitted or lost:
            queue.forget(lost)

    def _is_silent(self, job: Job) -> bool:
        if not job.delivery or (job.id, job.delivery) in self._here or time.monotonic() < self._blameless_until:
            return False
        return now_us() - job.heartbeat_us > self._shop.settings.worker_timeout_seconds * 1e6

    def _work(self, job_id: str, delivery: int) -> None:
        """On a thread of the queue's. However this ends, a job that is left unfinished falls silent and comes back."""
        self._here.add((job_id, delivery))
        try:
            if not self._leaving.is_set() and (claim := Claim.take(self._shop, job_id, delivery, self._leaving)):
                self._run(claim)
        except Handover:
            logger.info("Another worker has taken %s over.", job_id)
        except Exception as error:  # noqa: BLE001 - DBOS would store its text
            logger.error("The work on %s broke off:\n%s", job_id, stack_trace(error))
        finally:
            self._here.discard((job_id, delivery))
            self.wake()

    def _run(self, claim: Claim) -> None:
        try:
            with claim.kept_alive():
                JobRun(self._shop, claim).run()
        except Handover:
            claim.write(lambda connection: change_job(connection, claim.job.id, heartbeat_us=HANDED_OVER))
            logger_of(claim.job).info("The job is left for the next worker.")
