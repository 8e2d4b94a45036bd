"""SQL helpers for bulk reads and writes, and for sums of money."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any, TypeVar

from sqlalchemy import ColumnElement, Connection, Select, Table, TableClause, func

from counterfoil.core.money import MAX_AMOUNT

Row = tuple[object, ...]  # in the order of its table's columns

Item = TypeVar("Item")

_MAX_SQLITE_VALUES = 30_000
SPLIT = 10**9


def in_batches(items: Iterable[Item], size: int = 2000) -> Iterator[list[Item]]:
    """Split items into lists that are small enough for one statement."""
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch


def fetch(connection: Connection, query: str, *values: object) -> Sequence[Any]:
    """Run raw SQL with `?` placeholders. It is for frequent queries that cost more to build than to run."""
    if connection.dialect.name == "postgresql":
        query = query.replace("?", "%s")
    return connection.exec_driver_sql(query, values).all()


def fetch_among(connection: Connection, query: str, values: Iterable[object], *first: object) -> Iterator[Any]:
    """Run a query that ends in `IN` over `values`, in batches. `first` fills its earlier placeholders."""
    for batch in in_batches(values):
        batch += batch[:1] * (_padded(len(batch)) - len(batch))
        yield from fetch(connection, f"{query} ({','.join('?' * len(batch))})", *first, *batch)


def _padded(count: int) -> int:
    """Round up to a power of two, so that a statement comes in few lengths.

    sqlite3 keeps the last 128 statements of a connection, each with the values that it last had. With a statement for
    every size of batch, that can be hundreds of megabytes.
    """
    return 1 << (count - 1).bit_length()


def select_by_ids(connection: Connection, query: Select[*tuple[Any, ...]], ids: Iterable[object]) -> Iterator[Any]:
    """Yield the rows of a query whose `id` column has one of these values."""
    for batch in in_batches(ids):
        yield from connection.execute(query.where(query.selected_columns.id.in_(batch)))


def insert_rows(connection: Connection, table: TableClause, rows: Sequence[Row], ending: str = "") -> None:
    """Insert rows directly through the driver. SQLAlchemy's handling of each value would cost more than the insert."""
    if not rows:
        return
    # A null is the slowest value to hand over, so a column of nothing else is left out.
    columns = zip(table.columns.keys(), zip(*rows, strict=True), strict=True)
    filled = {name: values for name, values in columns if values.count(None) < len(rows)}
    width, trimmed = len(filled), zip(*filled.values(), strict=True)
    start = f"INSERT INTO {table.name} ({', '.join(filled)})"
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"{start} VALUES ({', '.join(['%s'] * width)}) {ending}", list(trimmed))
        return
    # sqlite3's executemany gives up the GIL for every row, and then waits for the event loop to yield it.
    placeholders = f"({','.join('?' * width)})"
    for batch in in_batches(trimmed, _padded(_MAX_SQLITE_VALUES // width) // 2):
        length = _padded(len(batch))
        statement = f"{start} SELECT * FROM (VALUES {','.join([placeholders] * length)}) LIMIT ? {ending}"
        padding = (0,) * (width * (length - len(batch)))
        connection.exec_driver_sql(statement, (*chain.from_iterable(batch), *padding, len(batch)))


def add_to_rows(connection: Connection, table: Table, rows: Sequence[Row]) -> None:
    """Insert rows, or add their values to the existing ones. A sum stops at the largest value that a column holds."""
    old, added = f"{table.name}.{{name}}", "excluded.{name}"
    positive = f"CASE WHEN {old} > 0 THEN {old} ELSE 0 END"
    capped_sum = f"CASE WHEN {added} > {MAX_AMOUNT} - {positive} THEN {MAX_AMOUNT} ELSE {old} + {added} END"
    _upsert(connection, table, rows, capped_sum)


def replace_rows(connection: Connection, table: Table, rows: Sequence[Row]) -> None:
    _upsert(connection, table, rows, "excluded.{name}")


def _upsert(connection: Connection, table: Table, rows: Sequence[Row], value: str) -> None:
    key = table.primary_key.columns.keys()
    changes = [f"{column.name} = {value.format(name=column.name)}" for column in table.c if column.name not in key]
    insert_rows(connection, table, rows, ending=f"ON CONFLICT ({', '.join(key)}) DO UPDATE SET {', '.join(changes)}")


def split_sum(amount: ColumnElement[int]) -> tuple[ColumnElement[int], ColumnElement[int]]:
    """Sum an amount in two halves, for `joined_sum`. A single sum would overflow SQLite at 9.2 million USD."""
    return func.sum(amount // SPLIT), func.sum(amount % SPLIT)


def joined_sum(high: int | None, low: int | None) -> int:
    return int(high or 0) * SPLIT + int(low or 0)
