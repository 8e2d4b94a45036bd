"""Connections and transactions that behave the same on SQLite and PostgreSQL."""

import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Engine, Row, Select, create_engine, event, exc, make_url, tuple_
from sqlalchemy import Connection as Connection  # other packages name the type without importing SQLAlchemy

from counterfoil.core.errors import ConfigError, CounterfoilError, StoreUnavailable
from counterfoil.store import migrations
from counterfoil.store.rows import fetch
from counterfoil.store.threads import DatabaseThreads

SQLITE_FILE = "counterfoil.db"

_SQLITE_PRAGMAS = (
    "auto_vacuum = INCREMENTAL",
    "journal_mode = WAL",
    "synchronous = FULL",  # the journal is deleted once a commit returns
    "foreign_keys = ON",
    "secure_delete = ON",  # what is erased or expired must not linger in free space
    "journal_size_limit = 16777216",
    "temp_store = MEMORY",  # or each INSERT of many rows writes its undo log to a file
)
_WAL_HEADER_BYTES = 32
_WAIT_SECONDS = 5
_EXCLUSIVE_SECONDS = 30
_POLL_SECONDS = 0.02
_VACUUM_PAGES = 1000
_VACUUMED_TABLES = (
    "usage_records, request_logs, log_blocks, block_ids, log_keywords, bodies, blobs, blob_links, blob_words"
)
# PostgreSQL's classes for bad data, a broken constraint, a passed limit and a trigger's objection.
_DATA_ERROR_STATES = ("22", "23", "54", "P0")


class DataError(CounterfoilError):
    """The database is working, but rejects this data."""

    error_type = "Refused"


class Database:
    """A connection pool for SQLite or PostgreSQL. Failures surface as `StoreUnavailable` or `DataError`."""

    def __init__(self, url: URL, *, read_only: bool = False) -> None:
        self.location = url.database if url.drivername == "sqlite" else url.set(query={}).render_as_string()
        self._engine = _sqlite_engine(url, read_only) if url.drivername == "sqlite" else _postgres_engine(url)
        self.is_shared = url.drivername != "sqlite"  # other servers may be using it
        # Writers take turns, so they share one connection, which keeps its cached pages and its long statements.
        self._write_engine = self._engine if self.is_shared else _sqlite_engine(url, read_only)
        self._write_lock = None if self.is_shared else threading.Lock()
        self._queue_engine = _postgres_engine(url) if self.is_shared else None  # it connects only when it is used
        self.threads = DatabaseThreads()

    @property
    def queue_config(self) -> dict[str, Any]:
        """Where DBOS keeps the job queue: in its own schema in PostgreSQL, and in its own file beside SQLite's.

        With a pool of ours it gets our deadlines, and sets nothing on a session that PgBouncer may hand to others.
        """
        if self._queue_engine:
            return {"system_database_engine": self._queue_engine}
        return {"system_database_url": f"sqlite:///{Path(self.location or '').with_suffix('.queue.db')}"}

    @contextmanager
    def exclusive(self, name: str) -> Iterator[Connection]:
        """Open a write transaction on PostgreSQL, once no other node has one of this name.

        It holds no snapshot while it waits or once it has the lock, since `CREATE INDEX CONCURRENTLY` waits for those.
        """
        deadline = time.monotonic() + _EXCLUSIVE_SECONDS
        while time.monotonic() < deadline:
            with self.write() as connection:
                if fetch(connection, "SELECT pg_try_advisory_xact_lock(hashtextextended(?, 0))", name)[0][0]:
                    connection.exec_driver_sql("SHOW transaction_isolation")  # a query's snapshot lasts until the next
                    yield connection
                    return
            time.sleep(_POLL_SECONDS)
        raise StoreUnavailable("another node holds a lock")

    @contextmanager
    def read(self) -> Iterator[Connection]:
        with translate_errors(), self._engine.connect() as connection:
            yield connection

    @contextmanager
    def snapshot(self, *, is_long: bool = False) -> Iterator[Connection]:
        """Open a read transaction that sees one consistent state. A long one has the deadline of maintenance."""
        with self.read() as connection:
            if is_sqlite(connection):
                connection.exec_driver_sql("BEGIN")
            else:
                connection.execution_options(isolation_level="REPEATABLE READ", postgresql_readonly=True)
            if is_long:
                allow_long_statements(connection)
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with self._write_turn(), translate_errors(), self._write_engine.begin() as connection:
            if is_sqlite(connection):
                # A transaction that starts as a reader fails, without waiting, if another has written since.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            else:
                # A node that froze with a lock would stop all the others.
                connection.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = '30s'")
            yield connection

    def in_order(self, query: Select[*tuple[Any, ...]], size: int) -> Iterator[Sequence[Row[*tuple[Any, ...]]]]:
        """Yield batches of rows by `timestamp_us` and `id`. Each is a separate read, so a slow caller blocks nobody."""
        order = query.selected_columns["timestamp_us", "id"]
        query, last = query.order_by(*order).limit(size), (-1, 0)
        while True:
            with self.read() as connection:
                rows = connection.execute(query.where(tuple_(*order) > last)).all()
            if not rows:
                return
            yield rows
            last = rows[-1].timestamp_us, rows[-1].id

    @contextmanager
    def _write_turn(self) -> Iterator[None]:
        """Queue this process's writers. SQLite only polls for its lock, so a busy writer could starve the others."""
        if self._write_lock and not self._write_lock.acquire(timeout=_WAIT_SECONDS):
            raise StoreUnavailable("database is locked")
        try:
            yield
        finally:
            if self._write_lock:
                self._write_lock.release()

    def migrate(self) -> None:
        with self.read() as connection:
            if migrations.is_current(connection):
                return
        with self.write() as connection:
            allow_long_statements(connection)
            migrations.make_current(connection)

    def shrink(self) -> bool:
        """Release the free pages that merging the search index leaves. Return False if there is more to do."""
        return self._engine.dialect.name != "sqlite" or (not self.vacuum_step() and self.empty_wal(0))

    def empty_wal(self, wait_seconds: float = _WAIT_SECONDS) -> bool:
        """Truncate SQLite's write-ahead log, which holds old pages. Return False if a reader is still using it."""
        with self.read() as connection:
            if not is_sqlite(connection):
                return True
            connection.exec_driver_sql(f"PRAGMA busy_timeout = {wait_seconds * 1000:.0f}")
            try:
                return not connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").one()[0]
            finally:
                connection.exec_driver_sql(f"PRAGMA busy_timeout = {_WAIT_SECONDS * 1000}")

    def vacuum_step(self, pages: int = _VACUUM_PAGES) -> bool:
        """Release some free space, and return whether there is more."""
        with self.read() as connection:
            if not is_sqlite(connection):
                allow_long_statements(connection)
                # This frees the space for new rows, and blocks nobody.
                connection.execution_options(isolation_level="AUTOCOMMIT").exec_driver_sql(f"VACUUM {_VACUUMED_TABLES}")
                return False
            if not (before := connection.exec_driver_sql("PRAGMA freelist_count").scalar_one()):
                return False
            # Only as a script does it run to its end. Otherwise it frees one page.
            sqlite: sqlite3.Connection = connection.connection.driver_connection  # type: ignore[assignment]
            try:
                sqlite.executescript(f"PRAGMA incremental_vacuum({pages})")
            except sqlite3.OperationalError as error:
                raise StoreUnavailable(str(error)) from None
            return bool(0 < connection.exec_driver_sql("PRAGMA freelist_count").scalar_one() < before)

    def close(self) -> None:
        self.threads.close()
        self._engine.dispose()
        self._write_engine.dispose()
        if self._queue_engine:
            self._queue_engine.dispose()


def is_shared(url: str | None) -> bool:
    return bool(url and _checked_url(url).drivername != "sqlite")


def sqlite_file(data_dir: Path, url: str | None) -> Path | None:
    return None if is_shared(url) else Path(resolve_url(data_dir, url, must_exist=False).database or "")


def open_read_only(data_dir: Path, url: str | None) -> Database:
    """Open a database of this or an earlier release, without writing to it or migrating it."""
    database = Database(resolve_url(data_dir, url, must_exist=True), read_only=True)
    with database.read() as connection:
        migrations.check_readable(connection)
    return database


def untouched(url: URL) -> URL:
    """Return a URL that reads a SQLite database without changing it or its log, even on a read-only disk."""
    if url.drivername != "sqlite":
        return url
    path = Path(url.database or "").resolve()
    is_writable = os.access(path, os.W_OK) and os.access(path.parent, os.W_OK)
    try:
        wal_bytes = Path(f"{path}-wal").stat().st_size
    except FileNotFoundError:
        wal_bytes = None
    if wal_bytes not in (None, _WAL_HEADER_BYTES):
        # An ordinary connection would move the log that a crash left into the database.
        options = {"mode": "ro", "readonly_shm": str(int(Path(f"{path}-shm").exists()))}
    elif not is_writable:
        options = {"immutable": "1"}
    elif wal_bytes:
        # SQLite fails with "locking protocol" on a log that has only its header, unless it may rebuild the log's index.
        options = {"mode": "ro"}
    else:
        return url  # a read-only connection would leave an empty log behind
    return url.set(database=path.as_uri(), query=options | {"uri": "true"})


def resolve_url(data_dir: Path, url: str | None, *, must_exist: bool) -> URL:
    parsed = _checked_url(url) if url else URL.create("sqlite", database=str(data_dir / SQLITE_FILE))
    if must_exist and parsed.drivername == "sqlite" and not Path(parsed.database or "").exists():
        message = f"There is no database at {parsed.database}. Start `counterfoil serve`, or pass its --data-dir."
        raise ConfigError(message)
    return parsed


def open_database(data_dir: Path, url: str | None, *, create: bool) -> Database:
    parsed = resolve_url(data_dir, url, must_exist=not create)
    if parsed.drivername == "sqlite":
        path = Path(parsed.database or "")
        try:
            path.touch(mode=0o600)
        except OSError as error:
            raise ConfigError(f"{path}: cannot be written: {error.strerror}") from None
    database = Database(parsed)
    database.migrate()
    return database


def advance(connection: Connection, counter: str, by: int = 1) -> int:
    """Add to a counter and return its new value. The row stays locked until the commit, so values commit in order."""
    query = "UPDATE counters SET value = value + ? WHERE name = ? RETURNING value"
    return int(fetch(connection, query, by, counter)[0][0])


def lock_records(connection: Connection) -> int:
    """Stop others from adding or deleting records and content until the commit. Return the last record's id."""
    return advance(connection, "records", by=0)


def is_sqlite(connection: Connection) -> bool:
    return connection.dialect.name == "sqlite"


def counter_value(connection: Connection, counter: str) -> int:
    return int(fetch(connection, "SELECT value FROM counters WHERE name = ?", counter)[0][0])


def _checked_url(url: str) -> URL:
    try:
        parsed = make_url(url)
    except (exc.ArgumentError, ValueError):
        parsed = URL.create("unknown")
    match parsed.get_backend_name():
        case "postgresql" | "postgres":
            return parsed.set(drivername="postgresql+psycopg")
        case "sqlite" if parsed.database not in (None, "", ":memory:"):
            return parsed.set(drivername="sqlite")
    raise ConfigError("--database-url: must look like postgresql://user:password@host/database or sqlite:///file")


def _sqlite_engine(url: URL, read_only: bool) -> Engine:
    # A connection loses its cache when another writes, so the one that was used last is used next.
    options = {"timeout": _WAIT_SECONDS, "isolation_level": None}
    engine = create_engine(url, connect_args=options, hide_parameters=True, pool_use_lifo=True)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        if read_only:
            connection.execute("PRAGMA query_only = ON")
            return
        # Setting auto_vacuum waits for the write lock, and only an empty file takes it.
        is_new = connection.execute("PRAGMA page_count").fetchone()[0] == 0
        for pragma in _SQLITE_PRAGMAS if is_new else _SQLITE_PRAGMAS[1:]:
            connection.execute(f"PRAGMA {pragma}")

    return engine


def _postgres_engine(url: URL) -> Engine:
    from counterfoil.store.postgres import postgres_engine  # psycopg is slow to import

    return postgres_engine(url)


def allow_long_statements(connection: Connection) -> None:
    """Extend the deadline for maintenance, whose statements take as long as the database is large."""
    if not is_sqlite(connection):
        from counterfoil.store.postgres import extend_deadline

        extend_deadline(connection)


@contextmanager
def translate_errors() -> Iterator[None]:
    try:
        yield
    except exc.DBAPIError as error:
        # Later lines of PostgreSQL's messages may quote a row.
        reason = str(error.orig).partition("\n")[0]
        state = getattr(error.orig, "sqlstate", None) or ""
        if isinstance(error, exc.DataError | exc.IntegrityError) or state.startswith(_DATA_ERROR_STATES):
            raise DataError(reason) from None
        raise StoreUnavailable(reason) from None
    except exc.TimeoutError:
        raise StoreUnavailable("every connection to it is busy") from None
