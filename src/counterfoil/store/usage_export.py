"""Usage records in the order of time, with what their log rows add if those are still there."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from sqlalchemy import Connection, Row, Select, and_, func, or_, select, true

from counterfoil.store.database import Database, counter_value
from counterfoil.store.filters import LogFilter
from counterfoil.store.schema import call_kinds, request_logs, usage_records, workspaces

_ROWS_AT_ONCE = 200
_usage, _log, _kind = usage_records.c, request_logs.c, call_kinds.c
_JOINED = (
    usage_records.join(call_kinds, _kind.id == _usage.kind_id + 0)
    .outerjoin(workspaces, workspaces.c.id == _usage.workspace_id)
    .outerjoin(request_logs, _log.id == _usage.id)
)
_FIELDS = (
    *_usage["cost_source", "request_id", "provider_request_id", "provider", "model"],
    workspaces.c.name.label("workspace"),
    *_kind["user_identity", "api_key_name"],
    *_usage["correlation_id", "session_id", "agent_id", "log_type"],
    func.coalesce(_log.endpoint, _kind.route).label("endpoint"),
    *_usage["status_code", "outcome", "prompt_tokens", "completion_tokens"],
    *_usage["cache_read_input_tokens", "cache_creation_input_tokens", "reasoning_tokens"],
    *_usage["audio_input_tokens", "audio_output_tokens", "response_time_ms", "ttft_ms"],
    _log.error_message,
)
FIELDS = tuple(column.name for column in _FIELDS)
_COLUMNS = (
    *_usage["timestamp_us", "id", "cost", "cache_savings", "notional_cost", "tags"],
    _log.id.is_not(None),
    *_FIELDS,
)
_EVERYTHING = select(*_COLUMNS).select_from(_JOINED)


class ExportRow(NamedTuple):
    timestamp_us: int
    id: int
    cost: int | None
    cache_savings: int | None
    notional_cost: int | None
    tags: str | None
    has_log_row: bool
    fields: Sequence[object]  # as in FIELDS


def count(database: Database, wanted: LogFilter) -> int:
    with database.read() as connection:
        return connection.execute(_query(connection, wanted).with_only_columns(func.count())).scalar_one()


def batches(database: Database, wanted: LogFilter) -> Iterator[list[ExportRow]]:
    """Of what was written before the first."""
    with database.read() as connection:
        query = _query(connection, wanted).where(_usage.id + 0 <= counter_value(connection, "records"))
    for rows in _found(database, query) if wanted.search or wanted.content else database.in_order(query, _ROWS_AT_ONCE):
        yield [ExportRow._make((*row[:7], row[7:])) for row in rows]


def _found(database: Database, query: Select[*tuple[Any, ...]]) -> Iterator[Sequence[Row[*tuple[Any, ...]]]]:
    """Searches once, and not again for each lot."""
    order = _usage.timestamp_us, _usage.id
    with database.read() as connection:
        ids = array("q", connection.scalars(query.with_only_columns(_usage.id).order_by(*order)))
    for start in range(0, len(ids), _ROWS_AT_ONCE):
        is_in_lot = _usage.id.in_(list(ids[start : start + _ROWS_AT_ONCE]))
        with database.read() as connection:
            rows = connection.execute(_EVERYTHING.where(is_in_lot).order_by(*order)).all()
        yield rows


def _query(connection: Connection, wanted: LogFilter) -> Select[*tuple[Any, ...]]:
    halves = (and_(true(), *half.kinds(), *half.calls(connection)) for half in wanted.halves())
    return _EVERYTHING.where(or_(*halves), *wanted.during(_usage.timestamp_us))
