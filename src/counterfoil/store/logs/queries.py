"""Finds and counts the log rows that match a filter."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from operator import itemgetter
from typing import NamedTuple

from sqlalchemy import Connection, RowMapping, Select, func, select, true, tuple_

from counterfoil.core.clock import DAY_US
from counterfoil.store.content.search import is_common
from counterfoil.store.database import counter_value, is_sqlite
from counterfoil.store.logs.filters import Condition, LogFilter
from counterfoil.store.rows import select_by_ids
from counterfoil.store.schema import RECORD_COLUMNS, call_kinds, log_counts, request_logs, usage_records
from counterfoil.store.summaries import blocks
from counterfoil.store.summaries.counting import count_by_id

Position = tuple[int, int]  # a row's timestamp and id
Positions = Select[int, int]

NEAR_CALLS = 5000

_FEW_KINDS = 100
_DEEP = 200  # from this offset on, walking through time beats merging the newest rows of each kind
_usage, _log, _kind = usage_records.c, request_logs.c, call_kinds.c
_ROWS = usage_records.join(request_logs, _log.id == _usage.id)
# Named calls are found through the indexes of their ids. The `+ 0` stops the database from starting at the kinds.
_ROWS_WITH_KINDS = _ROWS.join(call_kinds, _kind.id == _usage.kind_id + 0)


class _Order(NamedTuple):
    """The direction of a listing, and the position after which it starts. Calling it puts a query in that order."""

    cursor: Position | None
    is_oldest_first: bool = False

    def __call__(self, query: Positions) -> Positions:
        order = query.selected_columns
        if self.cursor is not None:
            query = query.where(tuple_(*order) > self.cursor if self.is_oldest_first else tuple_(*order) < self.cursor)
        return query.order_by(*(column if self.is_oldest_first else column.desc() for column in order))


def count(connection: Connection, filters: LogFilter) -> int:
    return sum(_count(connection, half) for half in _halves(connection, filters))


def newest(
    connection: Connection, filters: LogFilter, limit: int, *, offset: int = 0, before: Position | None = None
) -> list[RowMapping]:
    in_order = _Order(before)
    found: list[Position] = []
    skipped = 0 if filters.search else offset
    for half in _halves(connection, filters):
        found += _first(connection, half, in_order, limit + offset - skipped, skipped, by_time=offset >= _DEEP)
    return _rows(connection, sorted(found, reverse=True)[offset - skipped :][:limit])


def oldest(connection: Connection, filters: LogFilter, limit: int, *, after: Position) -> list[RowMapping]:
    in_order = _Order(after, is_oldest_first=True)
    found = [
        position for half in _halves(connection, filters) for position in _first(connection, half, in_order, limit)
    ]
    return _rows(connection, sorted(found)[:limit])


def written_after(connection: Connection, filters: LogFilter, limit: int, *, last_id: int) -> list[RowMapping]:
    """Return rows in write order. A long call is written after later ones, so following by time would miss it."""
    # Without this bound, a row that is written between the two halves' queries could hide an earlier one.
    newest_id = counter_value(connection, "records")
    is_written = _usage.id <= newest_id
    if newest_id - last_id <= NEAR_CALLS:
        filters = replace(filters, among_ids=(last_id, newest_id))
    found: list[Position] = []
    for half in replace(filters, after_id=last_id).halves():
        found += connection.execute(_named(connection, half).where(is_written).order_by(_usage.id).limit(limit))
    return _rows(connection, sorted(found, key=itemgetter(1))[:limit])


def _halves(connection: Connection, filters: LogFilter) -> list[LogFilter]:
    """Split a search as `LogFilter.halves` does. A tag is looked for in the kinds alone if they all list theirs."""
    is_listed = filters.tag and not filters.has_unlisted_tags(connection)
    halves = (replace(filters, tags_listed=True) if is_listed else filters).halves()
    return [half for half in halves if not filters.search or connection.scalar(half.kind_ids().limit(1)) is not None]


def _first(
    connection: Connection,
    filters: LogFilter,
    in_order: _Order,
    limit: int,
    offset: int = 0,
    *,
    by_time: bool = False,
) -> list[Position]:
    def page(query: Positions) -> list[Position]:
        return list(connection.execute(in_order(query).limit(limit).offset(offset)))

    if not (is_sqlite(connection) or filters.names_calls) and _has_few_kinds(connection, filters, by_time=by_time):
        return page(_first_of_each_kind(connection, filters, in_order, limit + offset))
    for near in _nearby(connection, filters, in_order):
        if len(found := page(_positions(connection, near, by_time=by_time))) == limit:
            return found
    if filters.search and filters.candidates:
        # Most blocks may have the text, and the first few of them then fill the page.
        cursor, is_oldest_first = in_order
        from_us = cursor[0] if cursor else None
        for some, others_us in blocks.nearest(connection, filters.candidates, from_us, is_oldest_first=is_oldest_first):
            found = page(_positions(connection, replace(filters, candidates=some)))
            if len(found) == limit and (found[-1][0] < others_us if is_oldest_first else found[-1][0] > others_us):
                return found
    return page(_positions(connection, filters, by_time=by_time))


def _has_few_kinds(connection: Connection, filters: LogFilter, *, by_time: bool) -> bool:
    return connection.scalar(filters.kind_ids().offset(0 if by_time else _FEW_KINDS).limit(1)) is None


def _first_of_each_kind(connection: Connection, filters: LogFilter, in_order: _Order, limit: int) -> Positions:
    """Select the first rows of each kind, as SQLite does by itself. PostgreSQL would walk the log for a rare kind."""
    kinds = filters.kind_ids().subquery()
    conditions = _log.kind_id == kinds.c.id, *filters.during(_log.timestamp_us), *filters.calls(connection)
    first = in_order(select(_log.timestamp_us, _log.id).where(*conditions)).limit(limit).lateral()
    return select(*first.c).join_from(kinds, first, true())


def _nearby(connection: Connection, filters: LogFilter, in_order: _Order) -> Iterator[LogFilter]:
    """Narrow a search for a common word to the first calls. They usually fill a page, which avoids a large sort."""
    wordless = replace(filters, content=None, search=None)
    if wordless.names_calls or not any(is_common(connection, words) for words in filters.words):
        return
    near = in_order(_positions(connection, wordless)).limit(NEAR_CALLS).subquery()
    moment, call_id = near.c
    ends = select(func.min(moment), func.max(moment), func.min(call_id), func.max(call_id))
    start_us, end_us, lowest_id, highest_id = connection.execute(ends).one()
    if start_us is not None:
        yield replace(filters, start_us=start_us, end_us=end_us, among_ids=(lowest_id, highest_id))


def _count(connection: Connection, filters: LogFilter) -> int:
    def counted(calls: Positions) -> int:
        return connection.execute(calls.with_only_columns(func.count())).scalar_one()

    if summed := count_by_id(connection, filters):
        return summed.calls + counted(_positions(connection, summed.rest).where(summed.is_uncounted))
    if filters.names_calls or filters.of_sdk_record:
        return counted(_positions(connection, filters))
    total, kinds = 0, filters.kind_ids()
    if filters.endpoint_prefix:
        # The kind tells the path of most calls, and the rest are looked at one by one.
        total = counted(_positions(connection, filters, _kind.route.is_(None)))
        kinds = filters.kind_ids(_kind.route.is_not(None))
    for grain, start, end in filters.time_ranges([DAY_US]):
        table, moment = (log_counts, log_counts.c.day_us) if grain else (request_logs, _log.timestamp_us)
        calls = select(func.sum(log_counts.c.calls) if grain else func.count())
        total += int(connection.scalar(calls.where(moment >= start, moment < end, table.c.kind_id.in_(kinds))) or 0)
    return total


def _positions(connection: Connection, filters: LogFilter, *of_kind: Condition, by_time: bool = False) -> Positions:
    if filters.names_calls:
        return _named(connection, filters)
    is_of_kind = (_log.kind_id + 0 if by_time else _log.kind_id).in_(filters.kind_ids(*of_kind))
    conditions = is_of_kind, *filters.during(_log.timestamp_us), *filters.calls(connection)
    return select(_log.timestamp_us, _log.id).where(*conditions)


def _named(connection: Connection, filters: LogFilter) -> Positions:
    conditions = *filters.kinds(), *filters.during(_usage.timestamp_us), *filters.calls(connection)
    return select(_usage.timestamp_us, _usage.id).select_from(_ROWS_WITH_KINDS).where(*conditions)


def _rows(connection: Connection, positions: Sequence[Position]) -> list[RowMapping]:
    return with_ids(connection, [row_id for _, row_id in positions])


def with_ids(connection: Connection, ids: Sequence[int]) -> list[RowMapping]:
    query = select(*RECORD_COLUMNS).select_from(_ROWS)
    by_id = {row.id: row._mapping for row in select_by_ids(connection, query, ids)}
    return [by_id[row_id] for row_id in ids if row_id in by_id]
