"""Finds log rows."""

from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter

from sqlalchemy import Connection, RowMapping, Select, func, select, tuple_

from counterfoil.clock import DAY_US
from counterfoil.store.database import counter_value
from counterfoil.store.filters import Condition, LogFilter
from counterfoil.store.rows import in_lots
from counterfoil.store.schema import call_kinds, log_counts, request_logs, usage_records

Position = tuple[int, int]  # a row's timestamp and id

_DEEP = 200  # from this offset on, walking through time beats merging the newest rows of each kind
_usage, _log, _kind = usage_records.c, request_logs.c, call_kinds.c
_COLUMNS = (*_usage, *(column for column in _log if column.name not in _usage))
_ROWS = usage_records.join(request_logs, _log.id == _usage.id)
# Named calls are found through the indexes of their ids. A join leaves the database no other way in.
_ROWS_WITH_KINDS = _ROWS.join(call_kinds, _kind.id == _usage.kind_id + 0)


def count(connection: Connection, wanted: LogFilter) -> int:
    return sum(_count(connection, half) for half in wanted.halves())


def newest(
    connection: Connection, wanted: LogFilter, limit: int, *, offset: int = 0, before: Position | None = None
) -> list[RowMapping]:
    found: list[Position] = []
    for half in wanted.halves():
        query = _positions(connection, half, by_time=offset >= _DEEP)
        order = query.selected_columns
        if before is not None:
            query = query.where(tuple_(*order) < before)
        query = query.order_by(*(column.desc() for column in order))
        skipped = 0 if wanted.search else offset
        found += connection.execute(query.limit(limit + offset - skipped).offset(skipped))
    return _rows(connection, sorted(found, reverse=True)[offset - skipped :][:limit])


def oldest(connection: Connection, wanted: LogFilter, limit: int, *, after: Position) -> list[RowMapping]:
    found: list[Position] = []
    for half in wanted.halves():
        query = _positions(connection, half)
        order = query.selected_columns
        found += connection.execute(query.where(tuple_(*order) > after).order_by(*order).limit(limit))
    return _rows(connection, sorted(found)[:limit])


def written_after(connection: Connection, wanted: LogFilter, limit: int, *, last_id: int) -> list[RowMapping]:
    """In the order of writing. A long call is written after later ones, so following by time would miss it."""
    # Without this bound, a row that is written between the two halves' queries could hide an earlier one.
    is_written = _usage.id <= counter_value(connection, "records")
    found: list[Position] = []
    for half in replace(wanted, after_id=last_id).halves():
        found += connection.execute(_named(connection, half).where(is_written).order_by(_usage.id).limit(limit))
    return _rows(connection, sorted(found, key=itemgetter(1))[:limit])


def _count(connection: Connection, wanted: LogFilter) -> int:
    def counted(calls: Select[int, int]) -> int:
        return connection.execute(calls.with_only_columns(func.count())).scalar_one()

    if wanted.names_calls or wanted.of_sdk_record:
        return counted(_positions(connection, wanted))
    total, kinds = 0, wanted.kind_ids()
    if wanted.endpoint_prefix:
        # The kind tells the path of most calls, and the rest are looked at one by one.
        total = counted(_positions(connection, wanted, _kind.route.is_(None)))
        kinds = wanted.kind_ids(_kind.route.is_not(None))
    for grain, start, end in wanted.stretches([DAY_US]):
        table, moment = (log_counts, log_counts.c.day_us) if grain else (request_logs, _log.timestamp_us)
        calls = select(func.sum(log_counts.c.calls) if grain else func.count())
        total += int(connection.scalar(calls.where(moment >= start, moment < end, table.c.kind_id.in_(kinds))) or 0)
    return total


def _positions(
    connection: Connection, wanted: LogFilter, *of_kind: Condition, by_time: bool = False
) -> Select[int, int]:
    if wanted.names_calls:
        return _named(connection, wanted)
    is_of_kind = (_log.kind_id + 0 if by_time else _log.kind_id).in_(wanted.kind_ids(*of_kind))
    conditions = is_of_kind, *wanted.during(_log.timestamp_us), *wanted.calls(connection)
    return select(_log.timestamp_us, _log.id).where(*conditions)


def _named(connection: Connection, wanted: LogFilter) -> Select[int, int]:
    conditions = *wanted.kinds(), *wanted.during(_usage.timestamp_us), *wanted.calls(connection)
    return select(_usage.timestamp_us, _usage.id).select_from(_ROWS_WITH_KINDS).where(*conditions)


def _rows(connection: Connection, positions: Sequence[Position]) -> list[RowMapping]:
    ids = [row_id for _, row_id in positions]
    query = select(*_COLUMNS).select_from(_ROWS)
    by_id = {
        row["id"]: row for lot in in_lots(ids) for row in connection.execute(query.where(_usage.id.in_(lot))).mappings()
    }
    return [by_id[row_id] for row_id in ids if row_id in by_id]
