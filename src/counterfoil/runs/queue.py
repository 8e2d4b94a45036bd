"""The durable job queue, built on DBOS. A message holds only a job's id and its delivery number."""

import logging
import uuid
from collections.abc import Callable, Iterable
from contextlib import nullcontext

from dbos import DBOS, DBOSPortableJSONSerializer, SetWorkflowID

from counterfoil.store.database import Database
from counterfoil.store.jobs.rows import Job

_NAME = "jobs"
_POLL_SECONDS = 0.5


class Queue:
    """A connection to the job queue. DBOS is global, so a process can have only one."""

    def __init__(
        self, database: Database, work: Callable[[str, int], None], jobs_per_worker: int, *, is_worker: bool
    ) -> None:
        @DBOS.workflow(name="run_job")
        def run_job(job_id: str, delivery: int) -> None:
            work(job_id, delivery)

        self._run_job = run_job
        logging.getLogger("dbos").addHandler(logging.NullHandler())  # or it prints by itself, in a format of its own
        try:
            DBOS(
                config={
                    "name": "counterfoil",
                    **database.queue_config,  # type: ignore[typeddict-item]
                    "application_version": "1",  # a worker takes only what was queued under its own
                    "executor_id": str(uuid.uuid4()),  # the dispatcher recovers jobs, whichever worker had them
                    "serializer": DBOSPortableJSONSerializer(),
                    "log_level": "ERROR",
                    "use_listen_notify": False,
                    "enable_otlp": False,
                    "sys_db_pool_size": 4,
                }
            )
            DBOS.listen_queues([_NAME] if is_worker else [])
            # DBOS guards the creation of its tables with a session's lock, which does not hold through PgBouncer.
            with database.exclusive("queue") if database.is_shared else nullcontext():
                DBOS.launch()
            DBOS.register_queue(_NAME, worker_concurrency=jobs_per_worker, polling_interval_sec=_POLL_SECONDS)
        except BaseException:
            self.close()
            raise
        self._is_worker = is_worker

    def put(self, job: Job) -> None:
        with SetWorkflowID(_workflow_id(job)):
            DBOS.enqueue_workflow(_NAME, self._run_job, job.id, job.delivery)
        if self._is_worker:
            DBOS.wake_queue(_NAME)

    def not_waiting(self, jobs: Iterable[Job]) -> list[Job]:
        """Return the jobs that are not in the queue, because a worker took them or they were never added."""
        waiting = {workflow.workflow_id for workflow in DBOS.list_workflows(status="ENQUEUED", load_input=False)}
        return [job for job in jobs if _workflow_id(job) not in waiting]

    def delete_finished(self, lost: Iterable[Job] = ()) -> None:
        """Delete all finished deliveries, and those of the `lost` jobs."""
        workflows = DBOS.list_workflows(status=["SUCCESS", "ERROR"], load_input=False)
        ended = [workflow.workflow_id for workflow in workflows]
        if ids := [*ended, *map(_workflow_id, lost)]:
            DBOS.delete_workflows(ids)

    def close(self) -> None:
        DBOS.destroy(destroy_registry=True)


def _workflow_id(job: Job) -> str:
    return f"{job.id}.{job.delivery}"
