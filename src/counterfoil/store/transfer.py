"""Copies every row of one database into an empty one of either kind, for backups, restores and moves."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from sqlalchemy import JSON, Connection, MetaData, Select, Text, cast, delete, func, inspect, select, update

from counterfoil.core.errors import ConfigError, StoreUnavailable
from counterfoil.store import migrations
from counterfoil.store.access.schema import device_logins, nodes, permits, shares
from counterfoil.store.codec import Codec, CorruptValue
from counterfoil.store.content import search
from counterfoil.store.database import (
    Database,
    allow_long_statements,
    is_sqlite,
    resolve_url,
    sqlite_file,
    translate_errors,
)
from counterfoil.store.jobs.schema import archives, jobs
from counterfoil.store.logs.schedule import Schedule, approve
from counterfoil.store.rows import Row, in_batches, insert_rows
from counterfoil.store.run_index.schema import findings, run_parts
from counterfoil.store.schema import blobs, block_ids, counters, log_blocks, metadata, run_totals

_TRANSIENT = (nodes.name, shares.name, permits.name, run_parts.name, findings.name, device_logins.name)
_SUMMARIES = (log_blocks.name, block_ids.name, run_totals.name)  # a server builds them again
_BATCH_BYTES = 1 << 20
_INSERTED_ROWS = 200  # sqlite3 keeps its last statements, and a long one takes megabytes
_FETCHED_ROWS = 500
_FETCHED_BLOBS = 8  # one may be as large as a request


@contextmanager
def open_exclusive(data_dir: Path, url: str | None) -> Iterator[Database]:
    """Open SQLite read-only and lock it. The lock detects any process that has the file open, from any directory."""
    with closing(Database(resolve_url(data_dir, url, must_exist=True), read_only=True)) as database:
        try:
            with database.read() as connection:
                connection.exec_driver_sql("PRAGMA busy_timeout = 0")
                connection.exec_driver_sql("PRAGMA locking_mode = EXCLUSIVE")
                migrations.check_readable(connection)
        except StoreUnavailable as error:
            if "is locked" not in error.reason:
                raise
            raise ConfigError(f"{database.location}: is in use. Stop its server and workers first.") from None
        yield database


@contextmanager
def open_new(data_dir: Path, url: str | None) -> Iterator[Database]:
    """Open a database without migrating it. A file created here is removed if a failure leaves it without tables."""
    path = sqlite_file(data_dir, url)
    if created := None if path is None or path.exists() else path:
        created.touch(mode=0o600, exist_ok=False)
    database = Database(resolve_url(data_dir, url, must_exist=False))
    try:
        yield database
    except BaseException:
        if created and not _is_filled(database):
            database.close()
            created.unlink()
        raise
    finally:
        database.close()


def _is_filled(database: Database) -> bool:
    with database.read() as connection:
        return migrations.is_current(connection)


def all_rows(connection: Connection) -> Iterator[tuple[str, list[str], list[Row]]]:
    """Yield a snapshot's rows in batches, with their table and columns. A row comes after those that it refers to."""
    schema = metadata if migrations.is_current(connection) else _stored_tables(connection)
    for table in schema.sorted_tables:
        if table.name not in (*_TRANSIENT, *_SUMMARIES):
            # As text, JSON keeps its spelling, and its null stays apart from SQL's.
            columns = [cast(column, Text) if isinstance(column.type, JSON) else column for column in table.c]
            query = select(*columns).order_by(*table.primary_key)
            for batch in _batches(connection, query, _FETCHED_BLOBS if table.name == blobs.name else _FETCHED_ROWS):
                yield str(table.name), list(map(str, table.c.keys())), batch


def artifact_locations(connection: Connection) -> list[tuple[str, str]]:
    """Return the id of each job and upload, with the URL of its artifact store."""
    query = select(jobs.c.id, jobs.c.shelf).union_all(select(archives.c.id, archives.c.shelf))
    return [(name, artifact_store) for name, artifact_store in connection.execute(query)]


class RowImporter:
    """Creates empty tables at a given schema revision, fills them, and then migrates them to the current one."""

    def __init__(self, connection: Connection, schema: str) -> None:
        self._connection = connection
        migrations.upgrade(connection, to=schema)
        found = _stored_tables(connection)
        self._tables = found.tables
        for table in reversed(found.sorted_tables):
            connection.execute(delete(table))

    def fits(self, name: str, columns: list[str]) -> bool:
        return name in self._tables and sorted(columns) == sorted(self._tables[name].c.keys())

    def add(self, name: str, columns: list[str], rows: Sequence[Row]) -> None:
        table = self._tables[name]
        order = [columns.index(column.name) for column in table.c]
        with translate_errors():
            for batch in in_batches(rows, _INSERTED_ROWS):
                insert_rows(self._connection, table, [tuple(map(row.__getitem__, order)) for row in batch])

    def finish(self) -> None:
        connection = self._connection
        if not is_sqlite(connection):
            self._advance_sequences()
        migrations.upgrade(connection)
        _index_words(connection)
        connection.execute(update(counters).filter_by(name=run_parts.name).values(value=0))  # pages fill it in again
        if not is_sqlite(connection):
            connection.exec_driver_sql(f"ANALYZE {', '.join(metadata.tables)}, blob_words")

    def hold_retention(self) -> None:
        """Keep what is past its retention until an admin decides, since the data is older than when it was saved."""
        approve(self._connection, Schedule())

    def _advance_sequences(self) -> None:
        for table in self._tables.values():
            if (column := table.autoincrement_column) is not None:
                sequence = func.pg_get_serial_sequence(table.name, column.name)
                self._connection.execute(select(func.setval(sequence, func.coalesce(func.max(column), 0) + 1, False)))


@contextmanager
def importing(database: Database, schema: str) -> Iterator[RowImporter]:
    """Create and fill the tables in one transaction. Raise `ConfigError` if the database is not empty."""
    with database.write() as connection:
        if not is_sqlite(connection):
            # Files are written between the statements, and no node is there to be held up.
            connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
        allow_long_statements(connection)
        migrations.lock(connection)
        if inspect(connection).get_table_names():
            message = f"{database.location}: is not empty. Give a new database, on which no server has started."
            raise ConfigError(message)
        yield RowImporter(connection, schema)


def _stored_tables(connection: Connection) -> MetaData:
    """Return the tables as the database has them, which may be at an earlier schema revision."""
    found = MetaData()
    found.reflect(connection, only=lambda name, _: name in metadata.tables)
    return found


def _index_words(connection: Connection) -> None:
    """Rebuild the search index. It differs between the databases, so it is never copied."""
    unpack = Codec().unpack
    texts: dict[int, bytes] = {}
    size = 0
    query = select(blobs.c.id, blobs.c.data).order_by(blobs.c.id).execution_options(yield_per=_FETCHED_BLOBS)
    for blob_id, data in connection.execute(query):
        with suppress(CorruptValue):  # `verify` reports it, and the rest is still worth restoring
            texts[blob_id] = unpack(data)
            size += len(texts[blob_id])
        if size > _BATCH_BYTES:
            search.index(connection, texts)
            texts, size = {}, 0
    search.index(connection, texts)
    connection.execute(update(counters).where(counters.c.name == "dead_words").values(value=0))


def _batches(connection: Connection, query: Select[*tuple[Any, ...]], fetched: int) -> Iterator[list[Row]]:
    batch: list[Row] = []
    size = 0
    for row in connection.execute(query.execution_options(yield_per=fetched)):
        batch.append(tuple(row))
        size += 16 * len(row) + sum(len(value) for value in row if isinstance(value, str | bytes))
        if size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
