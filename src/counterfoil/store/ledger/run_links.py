"""Links each record of a run to the one before it, so that a bundle of the run cannot leave one out.

A link is a record's id, or 0 for the first record. It is in the usage record, so the ledger fixes it at once.
"""

from collections.abc import Iterator, Sequence
from hashlib import sha256
from typing import NamedTuple

from sqlalchemy import Connection, delete, select

from counterfoil.core.ids import ULID_LENGTH
from counterfoil.records.record import Record
from counterfoil.store.logs.filters import LogFilter
from counterfoil.store.rows import fetch_among, replace_rows
from counterfoil.store.schema import run_heads, usage_records

Links = tuple[int | None, int | None]  # by correlation id and by session id

_usage = usage_records.c


class RunEntries(NamedTuple):
    """Where a run's records are in the ledger."""

    positions: list[int]
    lost: list[int]  # the positions that a link names, but whose usage record is gone
    workspace_ids: list[int]


def link_records(connection: Connection, ids: range, records: Sequence[Record]) -> list[Links]:
    """Return the links of new records, and store the new end of each run. The caller must hold `lock_records`."""
    keys = [tuple(_run_keys(record)) for record in records]
    runs = {key for pair in keys for key in pair if key}
    last_ids = dict.fromkeys(runs, 0) | dict(
        fetch_among(connection, "SELECT run, id FROM run_heads WHERE run IN", runs)
    )
    links = []
    for record_id, (run, session) in zip(ids, keys, strict=True):
        links.append((last_ids[run] if run else None, last_ids[session] if session else None))
        last_ids.update((key, record_id) for key in (run, session) if key)
    replace_rows(connection, run_heads, list(last_ids.items()))
    return links


def find_run(connection: Connection, filters: LogFilter) -> RunEntries:
    """Find the entries of the run that a filter names."""
    run = filters.run_id or ""
    columns = _usage["id", "workspace_id", "correlation_id", "session_id", "previous_in_run", "previous_in_session"]
    query = select(*columns).where((_usage.kind_id + 0).in_(filters.kind_ids()), *filters.calls(connection))
    ids, linked, workspace_ids = set(), set(), set()
    for record_id, workspace_id, correlation_id, session_id, in_run, in_session in connection.execute(query):
        ids.add(record_id)
        workspace_ids.add(workspace_id)
        linked |= {correlation_id == run and in_run, session_id == run and in_session}
    heads = select(run_heads.c.id).where(run_heads.c.run.in_([_key(each, run) for each in workspace_ids]))
    lost = filter(None, linked.union(connection.scalars(heads)) - ids)
    return RunEntries(sorted(each - 1 for each in ids), sorted(each - 1 for each in lost), sorted(workspace_ids))


def forget_purged_runs(connection: Connection) -> None:
    connection.execute(delete(run_heads).where(~select(_usage.id).where(_usage.id == run_heads.c.id).exists()))


def _run_keys(record: Record) -> Iterator[bytes | None]:
    labels = record.labels
    # A call that names no run has its own id as its correlation id. Most calls are like that, and cost nothing here.
    run = None if labels.correlation_id == record.request_id[:ULID_LENGTH] else labels.correlation_id
    for name in (run, None if labels.session_id == run else labels.session_id):
        yield _key(record.caller.workspace_id, name) if name and record.log_type != "audit" else None


def _key(workspace_id: int, run: str) -> bytes:
    return sha256(f"{workspace_id} {run}".encode()).digest()[:16]
