"""Builds the summary of a block, and checks the stored ones against the records."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain
from typing import Any

from sqlalchemy import ColumnElement, Connection, case, func, insert, select

from counterfoil.ledger.errors import Tampered
from counterfoil.store.database import Database, counter_value
from counterfoil.store.logs.filters import KINDS_WITH_OWN_TEXT, SEARCHED_TEXTS, has_default_correlation_id
from counterfoil.store.schema import block_ids, log_blocks, request_logs, run_totals, usage_records
from counterfoil.store.summaries import blocks
from counterfoil.store.summaries.packing import Packed
from counterfoil.store.summaries.run_sums import run_sums

_usage, _log, _block = usage_records.c, request_logs.c, log_blocks.c
_TIMES = [run_totals.c.keys().index(name) for name in ("response_times", "ttfts")]


def unsummarized(database: Database) -> list[int]:
    """Return the full blocks that have no summary, newest first."""
    with database.read() as connection:
        full = range(counter_value(connection, "records") // blocks.SIZE)
        return sorted(set(full).difference(connection.scalars(select(_block.block))), reverse=True)


def summarize(database: Database, block: int) -> None:
    """Store the summary of a full block, unless another node has done so."""
    ids = blocks.ids_of(block, block)
    with database.write() as connection:
        blocks.lock(connection)
        if connection.scalar(select(_block.block).filter_by(block=block)) is not None:
            return
        errors, kinds = _errors(connection, ids), _store_ids(connection, block)
        connection.execute(insert(log_blocks).values((block, *_period(connection, block), errors, *kinds)))
        connection.execute(insert(run_totals).from_select(run_totals.c.keys(), run_sums(connection, block)))


def check_summaries(connection: Connection) -> None:
    """Raise `Tampered` unless the stored totals of runs are those of the usage records."""
    checked = 0
    # Only the summaries of an earlier schema lack kinds and scopes. Migrating deletes them.
    periods = select(*_block["block", "first_us", "last_us"]).where(_block.kinds.is_not(None))
    for block, *period in connection.execute(periods).all():
        stored = _comparable(connection.execute(select(run_totals).filter_by(block=block)))
        expected = _comparable(connection.execute(run_sums(connection, block)))
        if stored != expected or period != _period(connection, block):
            first_id, last_id = blocks.ids_of(block, block)
            raise Tampered(f"The totals of runs do not fit the usage records with the ids {first_id} to {last_id}.")
        checked += stored.total()
    if checked != connection.scalar(select(func.count(run_totals.c.scope))):
        raise Tampered("A row of run_totals belongs to no block.")


def _period(connection: Connection, block: int) -> list[int]:
    moment = _usage.timestamp_us + 0
    query = select(func.min(moment), func.max(moment)).where(_usage.id.between(*blocks.ids_of(block, block)))
    return [each or 0 for each in connection.execute(query).one()]


def _errors(connection: Connection, ids: blocks.Range) -> ColumnElement[str]:
    """Return the distinct searched texts of some log rows, one on each line, in the database's lower case."""
    query = select(*SEARCHED_TEXTS).where(_log.id.between(*ids), (_log.kind_id + 0).in_(KINDS_WITH_OWN_TEXT))
    values = chain.from_iterable(connection.execute(query).all())
    return func.lower("\n".join(filter(None, dict.fromkeys(values))))


def _store_ids(connection: Connection, block: int) -> Packed:
    """Store a block's ids, and return the kinds of its log rows in the same order."""
    # A correlation id that is a part of the request id would match nothing more.
    correlation_id = case((~has_default_correlation_id(usage_records), _usage.correlation_id)).label("correlation_id")
    columns = [correlation_id, *_usage["request_id", "session_id", "provider_request_id"]]
    query = select(_log.kind_id, *columns).outerjoin_from(usage_records, request_logs, _log.id == _usage.id)
    rows = connection.execute(query.where(_usage.id.between(*blocks.ids_of(block, block)))).all()
    for place, column in enumerate(columns, 1):
        if any(values := [row[place] or "" for row in rows]):
            packed = Packed.of(values)
            lines = blocks.lower(connection, packed.lines)
            connection.execute(insert(block_ids).values((block, column.name, *_limits(lines), lines, packed.indexes)))
    return Packed.of([str(row.kind_id or "") for row in rows])


def _limits(lines: str) -> tuple[str, int, bytes, bytes]:
    """Return the characters in some ids, the length of the longest, and the lowest and the highest of that length."""
    ids = lines.split("\n")
    length = max(map(len, ids))
    longest = [each for each in ids if len(each) == length]
    return "".join(sorted(set(lines))), length, min(longest).encode(), max(longest).encode()


def _comparable(rows: Iterable[Sequence[Any]]) -> Counter[tuple[Any, ...]]:
    """A database lists the times of a group in any order."""
    return Counter(
        tuple(" ".join(sorted(each.split())) if each and place in _TIMES else each for place, each in enumerate(row))
        for row in rows
    )
