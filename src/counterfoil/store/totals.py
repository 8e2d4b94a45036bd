"""Usage by kind of call, for each hour and each day. It is written with the records, and outlives them."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from sqlalchemy import BigInteger, ColumnElement, Connection, case, cast, func, literal, select

from counterfoil.clock import DAY_US, HOUR_US
from counterfoil.money import MAX_AMOUNT
from counterfoil.records.record import KEPT_FOR_GOOD, Record
from counterfoil.store.histogram import with_durations
from counterfoil.store.kinds import Kind
from counterfoil.store.rows import Row, replace_rows
from counterfoil.store.schema import SUMS, usage_records, usage_totals
from counterfoil.usage import Usage

# Each call is in one row of each. The last leaves out who called, and so has few rows however many keys there are.
HOUR, DAY, WORKSPACE_DAY = GRAINS = ("hour", "day", "workspace_day")

Place = tuple[str, int, int]  # the key of a row of totals


def add_totals(connection: Connection, calls: Iterable[tuple[Record, Kind]], id_of: Mapping[Kind, int]) -> None:
    by_hour: defaultdict[tuple[int, Kind], list[Record]] = defaultdict(list)
    for record, kind in calls:
        if record.log_type not in KEPT_FOR_GOOD:
            by_hour[record.timestamp_us // HOUR_US * HOUR_US, kind].append(record)
    added: defaultdict[Place, list[tuple[list[int], list[Record]]]] = defaultdict(list)
    for (hour, kind), alike in by_hour.items():
        sums = [sum(column) for column in zip(*map(sums_of, alike), strict=True)]
        day = hour // DAY_US * DAY_US
        for place in (
            (HOUR, hour, id_of[kind]),
            (DAY, day, id_of[kind]),
            (WORKSPACE_DAY, day, id_of[kind.by_anyone()]),
        ):
            added[place].append((sums, alike))

    key = usage_totals.primary_key.columns
    nearby = [column.in_(set(values)) for column, values in zip(key, zip(*added, strict=True), strict=False)]
    before = (
        {tuple(row[:3]): row[3:] for row in connection.execute(select(usage_totals).where(*nearby))} if added else {}
    )
    rows: list[Row] = []
    for place, parts in added.items():
        *old_sums, response_times, ttfts = before.get(place, (*[0] * len(SUMS), "", ""))
        columns = zip(old_sums, *(sums for sums, _ in parts), strict=True)
        timed = [record for _, alike in parts for record in alike if record.outcome == "success"]
        rows.append(
            (
                *place,
                *(min(sum(column), MAX_AMOUNT) for column in columns),
                with_durations(response_times, filter(None, (record.response_time_ms for record in timed))),
                with_durations(ttfts, filter(None, (record.ttft_ms for record in timed))),
            )
        )
    replace_rows(connection, usage_totals, rows)


def sums_of(record: Record) -> tuple[int, ...]:
    """In the order of `SUMS`. `of_one_call` says the same in SQL."""
    usage, took, ttft = record.usage or Usage(), record.response_time_ms or 0, record.ttft_ms or 0
    output = usage.completion_tokens or 0
    return (
        1,
        record.cost.amount or 0,
        record.cost.cache_savings or 0,
        usage.prompt_tokens or 0,
        output,
        usage.cache_read_tokens or 0,
        usage.cache_write_tokens or 0,
        usage.reasoning_tokens or 0,
        took > 0,
        round(took * 1000),
        ttft > 0,
        round(ttft * 1000),
        took > 0 and output > 0,
        round(output * 1e6 / took) if took else 0,
        record.cost.notional or 0,
    )


def of_one_call() -> dict[str, ColumnElement[Any]]:
    """A usage record in the columns of `usage_totals`."""
    call = usage_records.c
    took, ttft, output = call.response_time_ms, call.ttft_ms, call.completion_tokens
    derived: dict[str, ColumnElement[Any]] = {
        "calls": literal(1),
        "timed_calls": case((took > 0, 1)),
        "response_time_us": func.round(took * 1000),
        "streamed_calls": case((ttft > 0, 1)),
        "ttft_us": func.round(ttft * 1000),
        "paced_calls": case(((took > 0) & (output > 0), 1)),
        "tokens_per_1000_s": case((took > 0, func.round(output * 1e6 / took))),
    }
    return {
        "start_us": call.timestamp_us,
        "kind_id": call.kind_id,
        **{name: cast(derived[name], BigInteger) if name in derived else call[name] for name in SUMS},
        "response_times": cast(case((call.outcome == "success", took)), usage_totals.c.response_times.type),
        "ttfts": cast(case((call.outcome == "success", ttft)), usage_totals.c.ttfts.type),
    }
