"""Finds log rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from sqlalchemy import ColumnElement, Connection, RowMapping, Select, exists, func, or_, select, tuple_

from counterfoil.store.schema import bodies, request_logs, usage_records

Position = tuple[int, int]  # a row's timestamp and id

_usage, _log = usage_records.c, request_logs.c
_JOINED = usage_records.join(request_logs, _log.id == _usage.id)
_COLUMNS = (*_usage, *(column for column in _log if column.name != "id"))
_BY_NAME = {column.name: column for column in _COLUMNS}
_SEARCHED = (
    *(_usage.request_id, _usage.correlation_id, _usage.session_id, _usage.model, _usage.provider),
    *(_log.api_key_name, _log.user_identity, _log.endpoint, _log.error_message),
)


@dataclass(frozen=True)
class LogFilter:
    equal: dict[str, object] = field(default_factory=dict)  # by column name
    start_us: int | None = None
    end_us: int | None = None
    lowest_status: int | None = None
    highest_status: int | None = None
    endpoint_prefix: str | None = None
    search: str | None = None
    search_bodies: bool = False
    with_audit: bool = True


def count(connection: Connection, wanted: LogFilter) -> int:
    return connection.execute(select(func.count()).select_from(_JOINED).where(*_conditions(wanted))).scalar_one()


def newest(
    connection: Connection, wanted: LogFilter, limit: int, *, offset: int = 0, before: Position | None = None
) -> list[RowMapping]:
    query = _rows(wanted).order_by(_usage.timestamp_us.desc(), _usage.id.desc())
    if before is not None:
        query = query.where(tuple_(_usage.timestamp_us, _usage.id) < before)
    return list(connection.execute(query.limit(limit).offset(offset)).mappings())


def oldest(connection: Connection, wanted: LogFilter, limit: int, *, after: Position) -> list[RowMapping]:
    query = _rows(wanted).where(tuple_(_usage.timestamp_us, _usage.id) > after)
    return list(connection.execute(query.order_by(_usage.timestamp_us, _usage.id).limit(limit)).mappings())


def written_after(connection: Connection, wanted: LogFilter, limit: int, *, last_id: int) -> list[RowMapping]:
    """In the order of writing. A long call is written after later ones, so following by time would miss it."""
    query = _rows(wanted).where(_usage.id > last_id).order_by(_usage.id)
    return list(connection.execute(query.limit(limit)).mappings())


def with_bodies(connection: Connection, wanted: LogFilter) -> RowMapping | None:
    query = _rows(wanted).add_columns(bodies.c.request_body, bodies.c.response_body)
    return connection.execute(query.outerjoin(bodies, bodies.c.id == _usage.id)).mappings().first()


def _rows(wanted: LogFilter) -> Select[*tuple[Any, ...]]:
    return select(*_COLUMNS).select_from(_JOINED).where(*_conditions(wanted))


def _conditions(wanted: LogFilter) -> Iterator[ColumnElement[bool]]:
    for name, value in wanted.equal.items():
        yield _BY_NAME[name] == value
    if not wanted.with_audit:
        yield _usage.log_type != "audit"
    if wanted.start_us is not None:
        yield _usage.timestamp_us >= wanted.start_us
    if wanted.end_us is not None:
        yield _usage.timestamp_us <= wanted.end_us
    if wanted.lowest_status is not None:
        yield _usage.status_code >= wanted.lowest_status
    if wanted.highest_status is not None:
        yield _usage.status_code <= wanted.highest_status
    if prefix := wanted.endpoint_prefix:
        yield func.substr(_log.endpoint, 1, len(prefix)) == prefix
    if text := wanted.search:
        places = [column.icontains(text, autoescape=True) for column in _SEARCHED]
        if wanted.search_bodies:
            in_bodies = (
                body.icontains(text, autoescape=True) for body in (bodies.c.request_body, bodies.c.response_body)
            )
            places.append(exists().where(bodies.c.id == _usage.id, or_(*in_bodies)))
        yield or_(*places)
