"""Adds up usage: from the totals of days and hours where they fit, and else from single calls."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, case, func, select

from counterfoil.clock import DAY_US, HOUR_US
from counterfoil.errors import HttpError
from counterfoil.ids import ULID_LENGTH
from counterfoil.pricing.cost import CostSource
from counterfoil.store.filters import LogFilter, Stretch
from counterfoil.store.rows import joined_sum, split_sum
from counterfoil.store.schema import SUMS, call_kinds, usage_records, usage_totals, workspaces
from counterfoil.store.totals import DAY, HOUR, WORKSPACE_DAY, of_one_call

MAX_GROUPS = 100_000

_kind, _call = call_kinds.c, usage_records.c
_MONEY = ("cost", "cache_savings", "notional_cost")
_COUNTS = tuple(name for name in SUMS if name not in _MONEY)
_OF_KINDS: dict[str, ColumnElement[Any]] = {
    "model": _kind.model,
    "provider": _kind.provider,
    "workspace": select(workspaces.c.name).where(workspaces.c.id == _kind.workspace_id).scalar_subquery(),
}
_OF_CALLERS = {"member": _kind.user_identity, "key": _kind.api_key_name, "tag": _kind.tags}
_OF_CALLS: dict[str, ColumnElement[Any]] = {
    # A call that was sent no correlation id has its own request id for one.
    "run": case(
        (func.substr(_call.request_id, 1, ULID_LENGTH) == _call.correlation_id, _call.session_id),
        else_=_call.correlation_id,
    ),
    "session": _call.session_id,
    "agent": _call.agent_id,
}
_PERIODS = {"hour": HOUR_US, "day": DAY_US, "month": DAY_US}
DIMENSIONS = (*_PERIODS, *_OF_KINDS, *_OF_CALLERS, *_OF_CALLS)


@dataclass(slots=True)
class Part:
    """Some of the calls of one group. A group may have several parts."""

    group: tuple[Any, ...]  # a time is its start, a month one of its days, and a tag the JSON list that holds it
    cost_source: CostSource
    successes: int
    sums: dict[str, int]
    response_times: str
    ttfts: str


def parts(connection: Connection, wanted: LogFilter, by: Sequence[str]) -> Iterator[Part]:
    stretches = wanted.stretches([HOUR_US] if "hour" in by else [DAY_US, HOUR_US])
    if stretches and (wanted.names_calls or _OF_CALLS.keys() & by):
        stretches = [(0, stretches[0][1], stretches[-1][2])]
    for stretch in stretches:
        rows = connection.execute(_query(connection, wanted, by, stretch).limit(MAX_GROUPS + 1)).all()
        if len(rows) > MAX_GROUPS:
            message = f"That makes over {MAX_GROUPS:,} groups. Ask for a shorter period, or for fewer groups."
            raise HttpError(422, "too_many_groups", message, param="group_by")
        for row in rows:
            source, successes, response_times, ttfts, *numbers = row[len(by) :]
            sums = {name: int(number or 0) for name, number in zip(_COUNTS, numbers, strict=False)}
            halves = numbers[len(_COUNTS) :]
            sums |= zip(_MONEY, map(joined_sum, halves[::2], halves[1::2]), strict=True)
            yield Part(row[: len(by)], source, int(successes or 0), sums, response_times or "", ttfts or "")


def _query(connection: Connection, wanted: LogFilter, by: Sequence[str], stretch: Stretch) -> Select[*tuple[Any, ...]]:
    grain, start, end = stretch
    table, column = (usage_totals, dict(usage_totals.c.items())) if grain else (usage_records, of_one_call())
    daily = DAY if wanted.names_callers or _OF_CALLERS.keys() & by else WORKSPACE_DAY
    moment = column["start_us"]
    periods = {name: moment // length * length for name, length in _PERIODS.items()}
    groups = [(_OF_KINDS | _OF_CALLERS | _OF_CALLS | periods)[name].label(f"by_{name}") for name in by]
    return (
        select(
            *groups,
            _kind.cost_source,
            func.sum(case((_kind.outcome == "success", column["calls"]))),
            *(func.aggregate_strings(column[name], " ") for name in ("response_times", "ttfts")),
            *(func.sum(column[name]) for name in _COUNTS),
            *(half for name in _MONEY for half in split_sum(column[name])),
        )
        .select_from(table.join(call_kinds, _kind.id == table.c.kind_id))
        .where(moment >= start, moment < end, *wanted.kinds())
        .where(
            *([usage_totals.c.grain == (HOUR if grain == HOUR_US else daily)] if grain else wanted.calls(connection))
        )
        .group_by(*(group.name for group in groups), _kind.cost_source)
    )
