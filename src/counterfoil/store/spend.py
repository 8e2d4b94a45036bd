"""Spend by account and day. It is written with the records, and never deleted with them."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection, case, func, select

from counterfoil.budget import LONGEST_WINDOW_DAYS, AccountId, Charge
from counterfoil.money import MAX_AMOUNT
from counterfoil.records.record import Record
from counterfoil.store.rows import add_to_rows, joined_sum, split_sum
from counterfoil.store.schema import spend

RUN_PREFIX = "run:"


class Spent(NamedTuple):
    account: AccountId
    day: int  # 0 for all the days that only a lifetime budget reaches back to
    amount: int
    calls: int
    unpriced_calls: int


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


def read_spend(connection: Connection, today: int, name: str | None = None) -> list[Spent]:
    """Of the accounts with that name, or else of every workspace, member and key."""
    day = case((spend.c.day > today - LONGEST_WINDOW_DAYS, spend.c.day), else_=0).label("since")
    totals = (*split_sum(spend.c.amount), func.sum(spend.c.calls), func.sum(spend.c.unpriced_calls))
    query = (
        select(spend.c.account, spend.c.reset_us, day, *totals)
        .where(~spend.c.account.startswith(RUN_PREFIX) if name is None else spend.c.account == name)
        .group_by(spend.c.account, spend.c.reset_us, "since")
    )
    return [
        Spent(AccountId(account, reset_us), since, joined_sum(high, low), int(calls), int(unpriced))
        for account, reset_us, since, high, low, calls, unpriced in connection.execute(query)
    ]
