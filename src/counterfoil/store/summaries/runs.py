"""Reads usage by run from the summaries, and only for the runs that a report may show."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from sqlalchemy import Connection, func, select

from counterfoil.store.access.directory import read_workspaces
from counterfoil.store.database import counter_value, is_sqlite
from counterfoil.store.logs.filters import Condition, LogFilter
from counterfoil.store.rows import SPLIT, in_batches
from counterfoil.store.schema import log_blocks, run_totals
from counterfoil.store.summaries import blocks
from counterfoil.store.summaries.run_sums import OF_KEY, OF_MEMBER, scopes_for
from counterfoil.store.usage.reports import UsageGroup, as_usage_group, moved_prices, period_groups, usage_groups

BY = ("run", "workspace")
_total, _block = run_totals.c, log_blocks.c


class TopRuns(NamedTuple):
    """The whole usage of some runs, grouped as in `BY`, and the number of runs that are left out."""

    parts: list[UsageGroup]
    others: int = 0


def top_runs(connection: Connection, filters: LogFilter, limit: int) -> TopRuns:
    """Read at least the `limit` most expensive runs, and the calls of no run. The connection must be a snapshot."""
    usable = select(_block.block).where(*filters.during(_block.first_us), *filters.during(_block.last_us))
    if not (_can_answer(filters) and (summarized := connection.scalars(usable).all())):
        return TopRuns(period_groups(connection, filters, BY))

    parts = list(_of_other_blocks(connection, filters, summarized))
    of_kind = _total.scope.in_(scopes_for(filters)) & (_total.kind_id + 0).in_(filters.kind_ids())
    # The runs that have other calls too are all read, so enough must be ranked to leave `limit` without them.
    wanted = {run for run, _ in (part.group for part in parts)}
    ranked, total = _ranked(connection, limit + len({part.group for part in parts}), _total.block.in_(usable), of_kind)
    stored = list(_stored(connection, wanted.union(ranked) - {None}, (_total.block + 0).in_(usable), of_kind))
    others = total - len({part.group for part in stored if part.group[0] is not None})

    parts += stored
    groups = {part.group for part in parts}
    return TopRuns(
        parts + [each for each in moved_prices(connection, filters, BY, parts) if each.group in groups], others
    )


def _can_answer(filters: LogFilter) -> bool:
    """Tell whether a filter either matches all the calls in a row of totals or none."""
    alike = ("log_type", "workspace_id", *OF_MEMBER, *OF_KEY)
    equal = {name: value for name, value in filters.equal.items() if name in alike}
    same = ("start_us", "end_us", "zone", "workspace", "with_restricted", "with_non_calls", "with_transfers")
    return filters == replace(LogFilter(equal), **{name: getattr(filters, name) for name in same})


def _of_other_blocks(connection: Connection, filters: LogFilter, summarized: Collection[int]) -> Iterator[UsageGroup]:
    """Read the calls of the blocks that have no summary, or that are partly in the period."""
    is_outside = blocks.is_outside(filters.start_us, filters.end_us)
    known = {*summarized, *connection.scalars(select(_block.block).where(is_outside))}
    last_block = blocks.block_of(counter_value(connection, "records"))
    for first, last in blocks.as_ranges(set(range(last_block + 1)) - known):
        yield from usage_groups(connection, replace(filters, ids=blocks.ids_of(first, last)), BY)


def _ranked(connection: Connection, limit: int, *chosen: Condition) -> tuple[list[str], int]:
    """Return the ids of the first runs in the order of a report, and the number of all runs."""
    cost = func.coalesce(func.sum(_total.cost_high) * SPLIT + func.sum(_total.cost_low), 0)
    name = _total.run_id if is_sqlite(connection) else _total.run_id.collate("C")
    query = select(_total.run_id, func.count().over()).where(_total.run_id.is_not(None), *chosen)
    query = query.group_by(_total.run_id, _total.workspace_id).order_by(
        cost.desc(), func.sum(_total.calls).desc(), name
    )
    rows = connection.execute(query.limit(limit)).all()
    return [run_id for run_id, _ in rows], rows[0][1] if rows else 0


def _stored(connection: Connection, run_ids: Collection[str], *chosen: Condition) -> Iterator[UsageGroup]:
    names = {number: workspace.name for number, workspace in read_workspaces(connection).items()}
    query = select(*list(_total)[:-3]).where(*chosen)
    for of_runs in (_total.run_id.is_(None), *map(_total.run_id.in_, in_batches(run_ids))):
        for run_id, workspace_id, *sums in connection.execute(query.where(of_runs)).all():
            yield as_usage_group((run_id, names.get(workspace_id)), sums)
