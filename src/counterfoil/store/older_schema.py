"""Reads a database of an earlier release as if it had been migrated, without changing it.

Each query gets common table expressions that stand in for the tables which later migrations added or extended. A new
table is empty, and a new column has its default.
"""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import Column, Connection, DefaultClause, Table, cast, event, inspect, null

from counterfoil.store import migrations
from counterfoil.store.database import Database, is_sqlite, resolve_url, untouched
from counterfoil.store.jobs.schema import jobs


@contextmanager
def read_any_schema(data_dir: Path, url: str | None) -> Iterator[Connection]:
    """Open a snapshot of a database of this or an earlier release. Not one byte of its data changes."""
    database = Database(untouched(resolve_url(data_dir, url, must_exist=True)), read_only=True)
    with closing(database), database.snapshot(is_long=True) as connection:
        if migrations.check_readable(connection) != migrations.HEAD:
            _emulate_migrations(connection)
        yield connection


def _emulate_migrations(connection: Connection) -> None:
    stored = {
        name: {each["name"] for each in found} for (_, name), found in inspect(connection).get_multi_columns().items()
    }
    stand_ins = [
        _stand_in(connection, table, stored.get(name, set()))
        for name, table in jobs.metadata.tables.items()
        if not stored.get(name, set()).issuperset(table.c.keys())
    ]
    if not stand_ins:
        return
    clause = f"WITH {', '.join(stand_ins)}"

    @event.listens_for(connection, "before_cursor_execute", retval=True)
    def add_stand_ins(
        _connection: object, _cursor: object, query: str, values: object, *_: object
    ) -> tuple[str, object]:
        has_own_clause = query.startswith("WITH ")  # a statement can have only one
        return f"{clause},{query.removeprefix('WITH')}" if has_own_clause else f"{clause} {query}", values


def _stand_in(connection: Connection, table: Table, stored: set[str]) -> str:
    columns = [
        f'"{column.name}"' if column.name in stored else f'{_default(connection, column)} AS "{column.name}"'
        for column in table.c
    ]
    source = f"FROM {'main.' * is_sqlite(connection)}{table.name}" if stored else "WHERE 1 = 0"
    return f"{table.name} AS NOT MATERIALIZED (SELECT {', '.join(columns)} {source})"


def _default(connection: Connection, column: Column[Any]) -> str:
    value = column.server_default.arg if isinstance(column.server_default, DefaultClause) else null()
    return str(cast(value, column.type).compile(connection, compile_kwargs={"literal_binds": True}))
