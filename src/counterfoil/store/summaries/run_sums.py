"""Adds up each run's calls in a block: those of each key, those of each member, and all of them.

Most runs have one key, so that one row serves for all three. A row's `scope` has a bit for each that it serves for.
"""

from typing import Any

from sqlalchemy import ColumnElement, CompoundSelect, Connection, Select, case, func, literal, select, union_all

from counterfoil.store.logs.filters import LogFilter
from counterfoil.store.schema import call_kinds, usage_records
from counterfoil.store.summaries import blocks
from counterfoil.store.usage.readings import Reading
from counterfoil.store.usage.reports import sums_query

EVERYONE, MEMBER, KEY = 1, 2, 4
OF_MEMBER, OF_KEY = ("member_id", "user_identity"), ("key_id", "api_key_name")  # columns of `call_kinds`

_GROUPED = 4  # the first columns of `run_totals`


def run_sums(connection: Connection, block: int) -> CompoundSelect[*tuple[Any, ...]]:
    """Select a block's rows of `run_totals`."""
    reading = Reading(LogFilter(ids=blocks.ids_of(block, block)), 0, 0, 2**62)
    query = sums_query(connection, reading, ["run", "workspace_id"]).group_by(*call_kinds.c[OF_MEMBER + OF_KEY])
    by_key = query.add_columns(func.min(usage_records.c.kind_id), *call_kinds.c[OF_MEMBER]).subquery()
    grouped = list(by_key.c)[:_GROUPED]
    counts = (func.count().over(partition_by=each) for each in (grouped, [*grouped, *by_key.c[OF_MEMBER]]))
    *totals, member_id, member_name, keys, members_keys = select(by_key, *counts).cte().c
    group, (successes, response_times, ttfts, *sums, kind_id) = totals[:_GROUPED], totals[_GROUPED:]

    def combined(scope: ColumnElement[int]) -> Select[*tuple[Any, ...]]:
        times = (func.aggregate_strings(each, " ") for each in (response_times, ttfts))
        columns = func.sum(successes), *times, *map(func.sum, sums), func.min(kind_id), literal(block), scope
        return select(*group, *columns).group_by(*group)

    of_key = case((keys == 1, KEY | MEMBER | EVERYONE), (members_keys == 1, KEY | MEMBER), else_=KEY)
    of_member = case((func.count() == func.min(keys), MEMBER | EVERYONE), else_=MEMBER)
    return union_all(
        select(*totals, literal(block), of_key),
        combined(of_member).where(members_keys > 1).group_by(member_id, member_name),
        combined(literal(EVERYONE)).where(members_keys < keys),
    )


def scopes_for(filters: LogFilter) -> list[int]:
    """Return the scopes of the rows that have each call once, and that tell apart the callers whom a filter names."""
    named = filters.equal.keys()
    bit = KEY if named & OF_KEY else MEMBER if named & OF_MEMBER else EVERYONE
    return [scope for scope in range(2 * KEY) if scope & bit]
