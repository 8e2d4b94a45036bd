"""What runs cost. No totals are kept by run, so only a bounded number of calls is read."""

from typing import NamedTuple

from sqlalchemy import Connection, case, func, select

from counterfoil.ids import ULID_LENGTH
from counterfoil.store.filters import LogFilter
from counterfoil.store.rows import joined_sum, split_sum
from counterfoil.store.schema import request_logs, usage_records

_call, _log = usage_records.c, request_logs.c


class RunCost(NamedTuple):
    run_id: str
    calls: int
    unpriced_calls: int
    estimated_calls: int
    input_tokens: int
    output_tokens: int
    cost: int


def run_costs(connection: Connection, wanted: LogFilter, among_newest: int) -> list[RunCost]:
    """`wanted` may ask only for kinds and a time."""
    # The sum keeps the database on the index of time, where it can stop early.
    newest = (
        select(_log.id)
        .where((_log.kind_id + 0).in_(wanted.kind_ids()), *wanted.during(_log.timestamp_us))
        .order_by(_log.timestamp_us.desc(), _log.id.desc())
        .limit(among_newest)
    )
    is_alone = func.substr(_call.request_id, 1, ULID_LENGTH) == _call.correlation_id
    query = (
        select(
            case((is_alone, _call.session_id), else_=_call.correlation_id).label("run"),
            func.count(),
            *(func.count(case((_call.cost_source == source, 1))) for source in ("unknown", "estimated")),
            *map(func.sum, (_call.prompt_tokens, _call.completion_tokens)),
            *split_sum(_call.cost),
        )
        .where(_call.id.in_(newest))
        .group_by("run")
    )
    return [
        RunCost._make((run_id, *(int(count or 0) for count in counts), joined_sum(high, low)))
        for run_id, *counts, high, low in connection.execute(query)
        if run_id is not None
    ]
