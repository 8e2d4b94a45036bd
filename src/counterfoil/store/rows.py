"""Writes many rows at once, and sums money."""

from collections.abc import Sequence
from itertools import chain

from sqlalchemy import ColumnElement, Connection, Table, func

from counterfoil.money import MAX_AMOUNT

Row = tuple[object, ...]  # in the order of its table's columns

_MAX_SQLITE_VALUES = 30_000
_SPLIT = 10**9


def insert_rows(connection: Connection, table: Table, rows: Sequence[Row], ending: str = "") -> None:
    """Goes to the driver directly: SQLAlchemy's handling of each value would cost more than the insert."""
    if not rows:
        return
    width = len(table.columns)
    start = f"INSERT INTO {table.name} ({', '.join(table.columns.keys())}) VALUES"
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"{start} ({', '.join(['%s'] * width)}) {ending}", list(rows))
        return
    # sqlite3's executemany gives up the GIL for every row, and then waits for the event loop to yield it.
    places, step = f"({','.join('?' * width)})", _MAX_SQLITE_VALUES // width
    for first in range(0, len(rows), step):
        some = rows[first : first + step]
        connection.exec_driver_sql(
            f"{start} {','.join([places] * len(some))} {ending}", tuple(chain.from_iterable(some))
        )


def add_to_rows(connection: Connection, table: Table, rows: Sequence[Row]) -> None:
    """Adds each value to the one that its row has already. A sum stops at the largest that a column holds."""
    sums = [
        f"{name} = CASE WHEN {table.name}.{name} > {MAX_AMOUNT} - excluded.{name} THEN {MAX_AMOUNT} "
        f"ELSE {table.name}.{name} + excluded.{name} END"
        for name, column in table.columns.items()
        if not column.primary_key
    ]
    key = ", ".join(table.primary_key.columns.keys())
    insert_rows(connection, table, rows, ending=f"ON CONFLICT ({key}) DO UPDATE SET {', '.join(sums)}")


def split_sum(amount: ColumnElement[int]) -> tuple[ColumnElement[int], ColumnElement[int]]:
    """Two sums for `joined_sum`. One alone would overflow SQLite's integers at 9.2 million USD."""
    return func.sum(amount // _SPLIT), func.sum(amount % _SPLIT)


def joined_sum(high: int | None, low: int | None) -> int:
    return int(high or 0) * _SPLIT + int(low or 0)
