"""Running totals that are written with the records and outlive them: usage by kind of call, and spend by account.

Durations are stored as histograms in text: entries of `milliseconds:count`, separated by spaces, where a lone number
counts once. Joining two such texts adds them up. Durations are rounded to steps, which moves each by at most 5%.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from sqlalchemy import (
    BigInteger,
    ColumnElement,
    Connection,
    FromClause,
    Select,
    and_,
    bindparam,
    case,
    cast,
    func,
    select,
)

from counterfoil.core.budget import LONGEST_WINDOW_DAYS, RUN_PREFIX, AccountId, Charge, Spent
from counterfoil.core.clock import DAY_US, HOUR_US
from counterfoil.core.money import MAX_AMOUNT
from counterfoil.core.usage import Usage
from counterfoil.pricing.cost import Cost
from counterfoil.records.log_types import CALL_TYPES, CORRECTION_TYPES
from counterfoil.records.record import Attempt, Caller, Correction, Labels, Record
from counterfoil.store.database import Database
from counterfoil.store.ledger.entries import UsageRow
from counterfoil.store.logs.dimensions import CallDimensions
from counterfoil.store.rows import Row, add_to_rows, fetch_among, joined_sum, replace_rows, split_sum
from counterfoil.store.schema import SUMS, earlier_spend, spend, usage_records, usage_totals

_STEP = math.log(1.09)
_SHORTEST_MS = 0.1
_NOBODY, _NO_LABELS = Caller(), Labels("", "")
_spent = select(spend).union_all(select(earlier_spend)).subquery("spent").c

# Each call is in one row of each. The last leaves out who called, and so has few rows however many keys there are.
HOUR, DAY, WORKSPACE_DAY = GRAINS = ("hour", "day", "workspace_day")

TotalsKey = tuple[str, int, int]  # the key of a row of totals


def in_steps(durations: Iterable[float | None]) -> Counter[float]:
    """Round durations to steps, and count each step."""
    steps = Counter([round(math.log(max(ms, _SHORTEST_MS)) / _STEP) for ms in durations if ms])
    return Counter({float(f"{math.exp(step * _STEP):.3g}"): count for step, count in steps.items()})


def with_steps(histogram: str, added: Iterable[Counter[float]]) -> str:
    counts = histogram_counts(histogram)
    for steps in added:
        counts.update(steps)
    return " ".join(f"{ms:g}:{count}" for ms, count in sorted(counts.items()))


def percentiles(histograms: Iterable[str], ranks: Sequence[int]) -> list[float | None]:
    """Return nearest-rank percentiles in milliseconds, or None if there is no data. `ranks` must be ascending."""
    if ":" not in (joined := " ".join(histograms)):  # single calls, which are quicker to sort than to count
        times = sorted(map(float, joined.split()))
        return [times[(rank * len(times) - 1) // 100] if times else None for rank in ranks]
    counts = histogram_counts(joined)
    total, seen = counts.total(), 0
    found: list[float | None] = []
    for ms, count in sorted(counts.items()):
        seen += count
        found += [ms for rank in ranks[len(found) :] if seen * 100 >= rank * total]
    return found or [None] * len(ranks)


def histogram_counts(histogram: str) -> Counter[float]:
    counts: Counter[float] = Counter()
    for entry, repeats in Counter(histogram.split()).items():
        ms, _, count = entry.partition(":")
        counts[float(ms)] += int(count or 1) * repeats
    return counts


class _Part(NamedTuple):
    """What some calls add to a row."""

    sums: list[int]
    response_times: Counter[float]
    ttfts: Counter[float]

    @classmethod
    def of(cls, records: list[Record]) -> "_Part":
        timed = [record for record in records if record.outcome == "success"]
        return cls(
            [sum(column) for column in zip(*map(record_sums, records), strict=True)],
            in_steps(record.response_time_ms for record in timed),
            in_steps(record.ttft_ms for record in timed),
        )


def add_totals(
    connection: Connection, calls: Iterable[tuple[Record, CallDimensions]], id_by_kind: Mapping[CallDimensions, int]
) -> None:
    added = group_calls(calls, id_by_kind)
    replace_rows(connection, usage_totals, totals_rows(added, _totals_near(connection, added)))


def group_calls(
    calls: Iterable[tuple[Record, CallDimensions]], id_by_kind: Mapping[CallDimensions, int]
) -> dict[TotalsKey, list[_Part]]:
    """Return what these calls add to each row of totals."""
    by_hour: defaultdict[tuple[int, CallDimensions], list[Record]] = defaultdict(list)
    for record, kind in calls:
        if record.log_type in CALL_TYPES:
            by_hour[record.timestamp_us // HOUR_US * HOUR_US, kind].append(record)
    added: defaultdict[TotalsKey, list[_Part]] = defaultdict(list)
    for (hour, kind), records in by_hour.items():
        part, day = _Part.of(records), hour // DAY_US * DAY_US
        added[HOUR, hour, id_by_kind[kind]].append(part)
        added[DAY, day, id_by_kind[kind]].append(part)
        added[WORKSPACE_DAY, day, id_by_kind[kind.without_caller()]].append(part)
    return added


def totals_rows(added: Mapping[TotalsKey, list[_Part]], before: Mapping[TotalsKey, Sequence[Any]]) -> list[Row]:
    """Return the rows of totals that result from adding to the earlier ones."""
    rows: list[Row] = []
    for key, parts in added.items():
        *old_sums, response_times, ttfts = before.get(key, (*[0] * len(SUMS), "", ""))
        columns = zip(old_sums, *(part.sums for part in parts), strict=True)
        sums = [min(sum(column), MAX_AMOUNT) for column in columns]
        response_times = with_steps(response_times, (part.response_times for part in parts))
        rows.append((*key, *sums, response_times, with_steps(ttfts, (part.ttfts for part in parts))))
    return rows


def _totals_near(connection: Connection, keys: Collection[TotalsKey]) -> dict[TotalsKey, Sequence[Any]]:
    """Read the totals with these keys, and perhaps a few more."""
    starts, kind_ids = {start for _, start, _ in keys}, {kind_id for *_, kind_id in keys}
    query = (
        f"SELECT {', '.join(usage_totals.c.keys())} FROM usage_totals"
        f" WHERE grain IN (?,?,?) AND start_us IN ({','.join('?' * len(starts))}) AND kind_id IN"
    )
    return {row[:3]: row[3:] for row in fetch_among(connection, query, kind_ids, *GRAINS, *starts)}


def record_sums(record: Record) -> tuple[int, ...]:
    """Return what a record adds to each of `SUMS`, in order. `call_columns` says the same in SQL."""
    usage, took, ttft = record.usage or Usage(), record.response_time_ms or 0, record.ttft_ms or 0
    output, cost = usage.completion_tokens or 0, record.cost
    return (
        record.calls,
        cost.amount or 0,
        cost.cache_savings or 0,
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
        cost.notional or 0,
        record.priced_calls,
    )


def as_counted(usage_row: Sequence[Any]) -> Record:
    """Rebuild from a usage record as much of its record as the totals and the spend count."""
    row = UsageRow(*usage_row)
    usage = Usage(
        prompt_tokens=row.prompt_tokens,
        completion_tokens=row.completion_tokens,
        cache_read_tokens=row.cache_read_input_tokens,
        cache_write_tokens=row.cache_creation_input_tokens,
        reasoning_tokens=row.reasoning_tokens,
    )
    cost = Cost(row.cost, row.cost_source, cache_savings=row.cache_savings, notional=row.notional_cost)
    return Record(
        request_id=row.request_id,
        timestamp_us=row.timestamp_us,
        log_type=row.log_type,
        caller=_NOBODY,
        labels=_NO_LABELS,
        method="",
        endpoint="",
        status_code=row.status_code,
        outcome=row.outcome,
        response_time_ms=row.response_time_ms,
        ttft_ms=row.ttft_ms,
        attempts=(Attempt("", None, cost, usage=usage),),
        charge=Charge.parse(row.charged_to) if row.charged_to else None,
        correction=None if row.corrects_us is None else Correction(row.corrects_us, row.priced_calls or 0),
    )


def call_columns() -> dict[str, ColumnElement[Any]]:
    """Express a usage record as the columns of `usage_totals`."""
    call = usage_records.c
    took, ttft, output = call.response_time_ms, call.ttft_ms, call.completion_tokens
    derived: dict[str, ColumnElement[Any]] = {
        "calls": case((call.log_type.in_(CORRECTION_TYPES), 0), else_=1),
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


def count_calls(records: FromClause, *conditions: ColumnElement[bool]) -> ColumnElement[int]:
    """Count the usage records that meet the conditions, without the corrections."""
    return func.count(case((and_(records.c.log_type.not_in(CORRECTION_TYPES), *conditions), 1)))


def count_unpriced(records: FromClause) -> ColumnElement[int]:
    """Count the calls of unknown cost among usage records, less those that the adjustments among them have priced."""
    return count_calls(records, records.c.cost.is_(None)) - func.coalesce(func.sum(records.c.priced_calls), 0)


def add_spend(connection: Connection, records: Sequence[Record]) -> None:
    add_to_rows(connection, spend, spend_rows(records))


def spend_rows(records: Sequence[Record]) -> list[Row]:
    """Return what these records add to the rows of spend."""
    by_charge: defaultdict[Charge, list[tuple[int, ...]]] = defaultdict(list)
    for record in records:
        if record.charge is not None:
            by_charge[record.charge].append(_spend_sums(record))
    by_row: defaultdict[tuple[str, int, int], list[tuple[int, ...]]] = defaultdict(list)
    for charge, sums in by_charge.items():
        for account, day in charge.days().items():
            by_row[*account, day] += sums
    return [
        (*key, *(min(sum(column), MAX_AMOUNT) for column in zip(*sums, strict=True))) for key, sums in by_row.items()
    ]


def _spend_sums(record: Record) -> tuple[int, ...]:
    """Return what a record adds to an account's amount, calls, unpriced calls and adjustments."""
    amount = record.cost.amount
    if record.correction:
        return amount or 0, 0, -record.priced_calls, amount or 0
    return amount or 0, 1, amount is None, 0


def read_spend(connection: Connection, today: int, *names: str) -> list[Spent]:
    """Read the spend of the named accounts or, with no names, of all but runs. `today` is in UTC."""
    rows = connection.execute(_spend_query(bool(names)), {"first_day": today - LONGEST_WINDOW_DAYS, "names": names})
    return [
        Spent(AccountId(account, reset_us), since, joined_sum(high, low), int(calls), int(unpriced), joined_sum(*rest))
        for account, reset_us, since, high, low, calls, unpriced, *rest in rows
    ]


@cache
def _spend_query(is_by_name: bool) -> Select[*tuple[Any, ...]]:
    """Build it once. Every run with a budget starts with it, and a built query is freed only by the cycle collector."""
    day = case((_spent.day >= bindparam("first_day"), _spent.day), else_=0).label("since")
    counts = func.sum(_spent.calls), func.sum(_spent.unpriced_calls)
    totals = (*split_sum(_spent.amount), *counts, *split_sum(_spent.adjustments))
    return (
        select(_spent.account, _spent.reset_us, day, *totals)
        .where(_spent.account.in_(bindparam("names")) if is_by_name else ~_spent.account.startswith(RUN_PREFIX))
        .group_by(_spent.account, _spent.reset_us, "since")
    )


def read_adjusted_spend(connection: Connection) -> dict[AccountId, dict[int, int]]:
    """Read the sums of the adjustments by account and day."""
    found: defaultdict[AccountId, dict[int, int]] = defaultdict(Counter)
    query = select(*_spent["account", "reset_us", "day", "adjustments"]).where(_spent.adjustments != 0)
    for account, reset_us, day, amount in connection.execute(query):
        found[AccountId(account, reset_us)][day] += amount
    return dict(found)


def find_spend(database: Database, today: int, name: str | None) -> list[Spent]:
    """Read the spend of one run or, with no name, all that a server starts with."""
    with database.read() as connection:
        if name:
            return read_spend(connection, today, name)
        # The clock may be far ahead, so the latest days with any spend are kept apart, however old they seem.
        latest = select(spend.c.day).distinct().order_by(spend.c.day.desc()).limit(LONGEST_WINDOW_DAYS)
        return read_spend(connection, min([today, *connection.scalars(latest)]))
