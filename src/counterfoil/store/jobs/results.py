"""Records the result of each job in the ledger as it ends, and checks stored jobs against that."""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator
from hashlib import sha256

import msgspec
from sqlalchemy import Connection, delete, func, select, update

from counterfoil.core.clock import now_us
from counterfoil.core.ids import new_ulid, trace_id_for
from counterfoil.formats.bundle import JobLine
from counterfoil.ledger.errors import Tampered
from counterfoil.ledger.leaf import Entry, Leaf, Purges, part_digest, read_metadata
from counterfoil.ledger.verifier import Report, entry_error
from counterfoil.records.record import AuditEvent, Caller, Labels, Record
from counterfoil.store.database import Database
from counterfoil.store.jobs.rows import lock_jobs
from counterfoil.store.jobs.schema import job_events, job_results, job_trials, jobs
from counterfoil.store.ledger import entries
from counterfoil.store.logs.append import append
from counterfoil.store.rows import replace_rows
from counterfoil.store.schema import ledger_leaves

OPERATION = "job.finish"
_RESUMED = "job.resume"

# These may change after a job has ended. Every other value is hashed unless it is null or false, so a migration that
# adds a column must leave it null or false in old rows.
_UNHASHED = frozenset({"sealed_order", "error", "absence", "shelf", "delivery", "heartbeat_us", "lost_workers"})
_HAS_ENDED = jobs.c.finished_us.is_not(None) | jobs.c.status.not_in(("queued", "running"))
_LACKS_RESULT = ~select(job_results.c.id).where(job_results.c.job_id == jobs.c.id).exists()


def record_result(connection: Connection, job_id: str) -> None:
    """Write the audit row that has the digest of an ended job, its trials and its events."""
    job, request_id = connection.execute(select(jobs).where(jobs.c.id == job_id)).one(), new_ulid()
    result = {"job_id": job_id, "status": job.status, "created_us": job.created_us}
    record = Record(
        request_id=request_id,
        timestamp_us=now_us(),
        log_type="audit",
        caller=Caller(job.workspace_id, auth_method="local"),
        labels=Labels(request_id, trace_id_for(request_id)),
        method="LOCAL",
        endpoint=OPERATION,
        status_code=200,
        outcome="success",
        event=AuditEvent("system_event", "create", "job", job_id),
        metadata={"operation": OPERATION, **result, "result": _digest(connection, job_id)},
    )
    (entry_id,) = append(connection, [record])
    # The job keeps a copy of the row, because audit rows may expire first.
    (stored,) = entries.at(connection, [entry_id - 1])
    replace_rows(connection, job_results, [(job_id, entry_id, stored.entry.part_text("row"))])


def read_result(connection: Connection, job_id: str) -> JobLine | None:
    """Return a job's result as a bundle shows it, or None if the job has not ended."""
    if stored := connection.execute(select(job_results).where(job_results.c.job_id == job_id)).first():
        return JobLine(stored.id - 1, stored.audit_row, b"".join(_hashed_lines(connection, job_id)).decode())
    return None


def withdraw_result(connection: Connection, job_id: str) -> None:
    """Remove the result and the last event of a job that goes on. The caller must write its `job.resume` audit row."""
    connection.execute(delete(job_results).where(job_results.c.job_id == job_id))
    connection.execute(delete(job_events).where(job_events.c.job_id == job_id, job_events.c.name == "done"))
    connection.execute(update(jobs).where(jobs.c.id == job_id).values(last_event=jobs.c.last_event - 1))


def record_old_results(database: Database) -> None:
    """Record the results of the jobs that ended under an earlier release."""
    while True:
        with database.write() as connection:
            lock_jobs(connection)
            if not (job_ids := connection.scalars(select(jobs.c.id).where(_HAS_ENDED, _LACKS_RESULT).limit(20)).all()):
                return
            for job_id in job_ids:
                record_result(connection, job_id)


class ResultCheck:
    """Checks that the ended jobs are those which the ledger recorded, less those which a purge removed."""

    def __init__(self, connection: Connection, purges: Purges) -> None:
        self._connection = connection
        self._purges = [each for each in purges.by_position.values() if each.purge.part == "jobs"]
        self._gone: Counter[int] = Counter()
        self._missing: dict[str, tuple[Entry, int]] = {}  # by job: the entry whose result is gone, and `created_us`

    def add(self, entry: Entry) -> None:
        """Check that the job of an audit entry is still stored, if that entry has a result."""
        if not entry.row or not (OPERATION.encode() in entry.row or _RESUMED.encode() in entry.row):
            return
        if (logged := read_metadata(entry.row)).get("operation") == _RESUMED:
            self._missing.pop(logged.get("job_id", ""), None)
        if logged.get("operation") != OPERATION:
            return
        result = select(job_results.c.id).join(jobs).where(jobs.c.id == logged["job_id"])
        if (entry_id := self._connection.scalar(result)) is None:
            self._missing[logged["job_id"]] = entry, logged["created_us"]
        elif not isinstance(entry_id, int) or entry_id <= entry.position:
            raise entry_error(entry, f"the job {logged['job_id']} has another result")

    def _check_purged(self, job_id: str, entry: Entry, created_us: int) -> None:
        later = self._purges[bisect_right(self._purges, entry.position, key=lambda each: each.position) :]
        covering = (each for each in later if created_us < each.purge.before_us)
        if not (purge := next((each for each in covering if self._gone[each.position] < each.purge.records), None)):
            raise entry_error(entry, f"the result of the job {job_id} is gone, and no purge accounts for that")
        self._gone[purge.position] += 1

    def finish(self, report: Report, *, allows_old: bool) -> None:
        """Check each job's result. With `allows_old`, jobs that ended under an earlier release may have none."""
        connection, checked = self._connection, 0
        for job_id, (entry, created_us) in self._missing.items():
            self._check_purged(job_id, entry, created_us)
        query = select(job_results, ledger_leaves.c.leaf).outerjoin(
            ledger_leaves, ledger_leaves.c.id == job_results.c.id
        )
        for job_id, _, row, encoded in connection.execute(query.execution_options(yield_per=100)):
            leaf, text = Leaf.decode(encoded), str(row).encode()
            logged = read_metadata(text) if leaf and (leaf.log_type, leaf.row) == ("audit", part_digest(text)) else {}
            if (logged.get("operation"), logged.get("result")) != (OPERATION, _digest(connection, job_id)):
                raise Tampered(f"The job {job_id}, its trials or its events were changed after it ended.")
            checked += 1
        if old := connection.scalar(select(func.min(jobs.c.id)).where(_HAS_ENDED, _LACKS_RESULT)):
            if not allows_old:
                raise Tampered(f"The job {old} has ended, but the ledger has no result for it.")
            report.not_established.append("The results of the jobs that ended under an earlier release.")
        if connection.scalar(select(jobs.c.id).where(~_HAS_ENDED).limit(1)):
            report.not_established.append("Anything about the jobs that have not ended yet.")
        if checked:
            report.established.append(f"Jobs whose trials and rewards are as they ended: {checked:,}.")


def _digest(connection: Connection, job_id: str) -> str:
    return sha256(b"".join(_hashed_lines(connection, job_id))).hexdigest()


def _hashed_lines(connection: Connection, job_id: str) -> Iterator[bytes]:
    for table, owner in (jobs, jobs.c.id), (job_trials, job_trials.c.job_id), (job_events, job_events.c.job_id):
        query = select(*(column for column in table.c if column.name not in _UNHASHED)).where(owner == job_id)
        try:
            rows = connection.execute(query.order_by(*table.primary_key)).mappings().all()
        except (ValueError, TypeError):
            raise Tampered(f"The job {job_id} is damaged.") from None
        for row in rows:
            # Adding 0.0 turns -0.0 into 0.0, as a move to SQLite would.
            values = {str(name): each + 0.0 if isinstance(each, float) else each for name, each in row.items()}
            filled = {name: each for name, each in values.items() if each is not None and each is not False}
            yield msgspec.json.encode(filled, order="sorted") + b"\n"
