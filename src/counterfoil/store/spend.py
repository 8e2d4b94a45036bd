"""Spend by account and day. It is written with the records, and never deleted with them."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import Connection, case, func, select

from counterfoil.budget import LONGEST_WINDOW_DAYS, RUN_PREFIX, AccountId, Charge, Spent
from counterfoil.money import MAX_AMOUNT
from counterfoil.records.record import Record
from counterfoil.store.database import Database
from counterfoil.store.rows import add_to_rows, joined_sum, split_sum
from counterfoil.store.schema import spend


def add_spend(connection: Connection, records: Sequence[Record]) -> None:
    by_charge: defaultdict[Charge, list[int | None]] = defaultdict(list)
    for record in records:
        if record.charge is not None:
            by_charge[record.charge].append(record.cost.amount)
    costs: defaultdict[tuple[str, int, int], list[int | None]] = defaultdict(list)
    for charge, amounts in by_charge.items():
        for account in charge.accounts:
            costs[*account, charge.day] += amounts
    rows = [
        (*place, min(sum(filter(None, amounts)), MAX_AMOUNT), len(amounts), amounts.count(None))
        for place, amounts in costs.items()
    ]
    add_to_rows(connection, spend, rows)


def read_spend(connection: Connection, today: int, *names: str) -> list[Spent]:
    """Of the accounts with those names, or else of every workspace, member and key."""
    day = case((spend.c.day > today - LONGEST_WINDOW_DAYS, spend.c.day), else_=0).label("since")
    totals = (*split_sum(spend.c.amount), func.sum(spend.c.calls), func.sum(spend.c.unpriced_calls))
    query = (
        select(spend.c.account, spend.c.reset_us, day, *totals)
        .where(spend.c.account.in_(names) if names else ~spend.c.account.startswith(RUN_PREFIX))
        .group_by(spend.c.account, spend.c.reset_us, "since")
    )
    return [
        Spent(AccountId(account, reset_us), since, joined_sum(high, low), int(calls), int(unpriced))
        for account, reset_us, since, high, low, calls, unpriced in connection.execute(query)
    ]


def find_spend(database: Database, today: int, name: str | None) -> list[Spent]:
    with database.read() as connection:
        return read_spend(connection, today, *[name] if name else [])
