"""A trial's key, and what the trial did with it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from counterfoil.access.secrets import hash_key, new_key
from counterfoil.core.clock import now_us
from counterfoil.runs.context import WorkerContext
from counterfoil.runs.lease import LEASE_US, JobLease
from counterfoil.store.database import Connection
from counterfoil.store.jobs.trial_keys import Lease, add_lease, calls_of, end_leases


@dataclass
class TrialSpend:
    has_called: bool = False
    was_clamped: bool = False
    refusal: str | None = None  # by a cap, if no call got through after it


@contextmanager
def leased_key(
    worker: WorkerContext, claim: JobLease, trial_id: str, budget: int | None, *, is_wanted: bool
) -> Iterator[str | None]:
    if not is_wanted:
        yield None
        return
    job, key = claim.job, new_key()
    lease = Lease(
        hash_key(key), job.key_id, job.id, trial_id, job.correlation_id, job.budget, budget, now_us() + LEASE_US
    )

    def principal(connection: Connection) -> None:
        claim.check()  # under the lock that a cancellation takes, so that no key outlives one
        add_lease(connection, lease)

    claim.write(principal)
    try:
        claim.with_retry(worker.context.on_change)
        yield key
    finally:
        claim.write(lambda connection: end_leases(connection, job.id, trial_id))
        claim.with_retry(worker.context.on_change)


def spending_of(worker: WorkerContext, claim: JobLease, trial_id: str) -> TrialSpend:
    """Ask once its lease has ended."""

    def read() -> TrialSpend:
        worker.context.await_records()
        spending = TrialSpend()
        for _, call in calls_of(worker.context.database, claim.job, trial_id):
            if call.attempts:
                spending.has_called, spending.refusal = True, None
                spending.was_clamped |= "clamped_max_tokens" in call.metadata.get("budget", ())
            elif call.metadata.get("error_code", "").endswith("budget_exceeded"):
                spending.refusal = call.error_message
        return spending

    return claim.with_retry(read)
