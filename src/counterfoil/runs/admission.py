"""Which jobs go on the queue: those that their workspace has room for, and those whose worker is lost."""

from collections import Counter
from collections.abc import Iterator, Sequence

from counterfoil.clock import now_us
from counterfoil.store.database import Database
from counterfoil.store.directory import read_quotas
from counterfoil.store.jobs.leases import end_leases
from counterfoil.store.jobs.rows import Job, change_job, find_job, lock_jobs, unfinished_jobs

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


def take_back(database: Database, job: Job) -> Job | None:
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
