"""Finds log rows."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, RowMapping, Select, func, select, tuple_

from counterfoil.clock import DAY_US
from counterfoil.store.filters import Condition, LogFilter
from counterfoil.store.schema import call_kinds, log_counts, request_logs, usage_records

Position = tuple[int, int]  # a row's timestamp and id

_usage, _log, _kind = usage_records.c, request_logs.c, call_kinds.c
_COLUMNS = (*_usage, *(column for column in _log if column.name not in _usage))
_ROWS = usage_records.join(request_logs, _log.id == _usage.id)
# Named calls are found through the indexes of their ids. A join leaves the database no other way in.
_ROWS_WITH_KINDS = _ROWS.join(call_kinds, _kind.id == _usage.kind_id + 0)


def count(connection: Connection, wanted: LogFilter) -> int:
    def counted(ids: Select[int]) -> int:
        return connection.execute(ids.with_only_columns(func.count())).scalar_one()

    if wanted.names_calls:
        return counted(_ids(connection, wanted))
    total, kinds = 0, wanted.kind_ids()
    if wanted.endpoint_prefix:
        # The kind tells the path of most calls, and the rest are looked at one by one.
        total = counted(_ids(connection, wanted, _kind.route.is_(None)))
        kinds = wanted.kind_ids(_kind.route.is_not(None))
    for grain, start, end in wanted.stretches([DAY_US]):
        table, moment = (log_counts, log_counts.c.day_us) if grain else (request_logs, _log.timestamp_us)
        calls = select(func.sum(log_counts.c.calls) if grain else func.count())
        total += int(connection.scalar(calls.where(moment >= start, moment < end, table.c.kind_id.in_(kinds))) or 0)
    return total


def newest(
    connection: Connection, wanted: LogFilter, limit: int, *, offset: int = 0, before: Position | None = None
) -> list[RowMapping]:
    ids, order = _ids(connection, wanted), _position(wanted)
    if before is not None:
        ids = ids.where(tuple_(*order) < before)
    return _rows(connection, ids.order_by(*(column.desc() for column in order)).limit(limit).offset(offset))


def oldest(connection: Connection, wanted: LogFilter, limit: int, *, after: Position) -> list[RowMapping]:
    order = _position(wanted)
    return _rows(connection, _ids(connection, wanted).where(tuple_(*order) > after).order_by(*order).limit(limit))


def written_after(connection: Connection, wanted: LogFilter, limit: int, *, last_id: int) -> list[RowMapping]:
    """In the order of writing. A long call is written after later ones, so following by time would miss it."""
    return _rows(connection, _named(connection, wanted).where(_usage.id > last_id).order_by(_usage.id).limit(limit))


def _position(wanted: LogFilter) -> Sequence[ColumnElement[int]]:
    columns = _usage if wanted.names_calls else _log
    return columns.timestamp_us, columns.id


def _ids(connection: Connection, wanted: LogFilter, *of_kind: Condition) -> Select[int]:
    if wanted.names_calls:
        return _named(connection, wanted)
    conditions = _log.kind_id.in_(wanted.kind_ids(*of_kind)), *wanted.during(_log.timestamp_us)
    return select(_log.id).where(*conditions, *wanted.calls(connection))


def _named(connection: Connection, wanted: LogFilter) -> Select[int]:
    conditions = *wanted.kinds(), *wanted.during(_usage.timestamp_us), *wanted.calls(connection)
    return select(_usage.id).select_from(_ROWS_WITH_KINDS).where(*conditions)


def _rows(connection: Connection, chosen: Select[Any]) -> list[RowMapping]:
    ids = connection.scalars(chosen).all()
    query = select(*_COLUMNS).select_from(_ROWS).where(_usage.id.in_(ids))
    by_id = {row["id"]: row for row in connection.execute(query).mappings()}
    return [by_id[row_id] for row_id in ids if row_id in by_id]
