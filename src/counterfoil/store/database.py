"""Connections and transactions, alike on SQLite and PostgreSQL."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from sqlalchemy import URL, Connection, Engine, create_engine, event, exc, make_url, select, update

from counterfoil.errors import ConfigError, CounterfoilError, StoreUnavailable
from counterfoil.store import migrations
from counterfoil.store.schema import counters

__all__ = ["Connection", "Database", "Refused", "advance", "counter_value", "open_database"]

SQLITE_FILE = "counterfoil.db"

_SQLITE_PRAGMAS = (
    "auto_vacuum = INCREMENTAL",
    "journal_mode = WAL",
    "synchronous = FULL",  # the journal is deleted once a commit returns
    "foreign_keys = ON",
    "journal_size_limit = 16777216",
)
_WAIT_SECONDS = 5
# PostgreSQL's classes for bad data, a broken constraint, a passed limit and a trigger's objection.
_REFUSAL_STATES = ("22", "23", "54", "P0")


class Refused(CounterfoilError):
    """The database works, and will not take this data."""


class Database:
    def __init__(self, url: URL) -> None:
        self.location = url.database if url.drivername == "sqlite" else url.set(query={}).render_as_string()
        self._engine = _sqlite_engine(url) if url.drivername == "sqlite" else _postgres_engine(url)

    @contextmanager
    def read(self) -> Iterator[Connection]:
        with _explained(), self._engine.connect() as connection:
            yield connection

    @contextmanager
    def write(self) -> Iterator[Connection]:
        with _explained(), self._engine.begin() as connection:
            if connection.dialect.name == "sqlite":
                # A transaction that starts as a reader fails, without waiting, if another has written since.
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            yield connection

    def migrate(self) -> None:
        with self.read() as connection:
            if migrations.is_current(connection):
                return
        with self.write() as connection:
            migrations.upgrade(connection)

    def close(self) -> None:
        self._engine.dispose()


def open_database(data_dir: Path, url: str | None, *, create: bool) -> Database:
    parsed = _checked_url(url) if url else URL.create("sqlite", database=str(data_dir / SQLITE_FILE))
    if parsed.drivername == "sqlite":
        path = Path(parsed.database or "")
        if not (create or path.exists()):
            raise ConfigError(f"There is no database at {path}. Start `counterfoil serve`, or pass its --data-dir.")
        try:
            path.touch(mode=0o600)
        except OSError as error:
            raise ConfigError(f"{path}: cannot be written: {error.strerror}") from None
    database = Database(parsed)
    database.migrate()
    return database


def advance(connection: Connection, counter: str, by: int = 1) -> int:
    """The counter's new value. Its row stays locked until the commit, so values are committed in order."""
    change = update(counters).where(counters.c.name == counter).values(value=counters.c.value + by)
    return connection.execute(change.returning(counters.c.value)).scalar_one()  # type: ignore[no-any-return]


def counter_value(connection: Connection, counter: str) -> int:
    return connection.execute(select(counters.c.value).where(counters.c.name == counter)).scalar_one()  # type: ignore[no-any-return]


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


def _sqlite_engine(url: URL) -> Engine:
    engine = create_engine(url, connect_args={"timeout": _WAIT_SECONDS, "isolation_level": None}, hide_parameters=True)

    @event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: object) -> None:
        # Setting auto_vacuum waits for the write lock, and only an empty file takes it.
        is_new = connection.execute("PRAGMA page_count").fetchone()[0] == 0
        for pragma in _SQLITE_PRAGMAS if is_new else _SQLITE_PRAGMAS[1:]:
            connection.execute(f"PRAGMA {pragma}")

    return engine


def _postgres_engine(url: URL) -> Engine:
    options = {"connect_timeout": _WAIT_SECONDS, "tcp_user_timeout": 30_000, "client_encoding": "utf8"}
    defaults = {name: value for name, value in options.items() if name not in url.query}
    return create_engine(
        url, connect_args=defaults, pool_pre_ping=True, pool_timeout=_WAIT_SECONDS, hide_parameters=True
    )


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except exc.DBAPIError as error:
        # Later lines of PostgreSQL's messages may quote a row.
        reason = str(error.orig).partition("\n")[0]
        state = getattr(error.orig, "sqlstate", None) or ""
        if isinstance(error, exc.DataError | exc.IntegrityError) or state.startswith(_REFUSAL_STATES):
            raise Refused(reason) from None
        raise StoreUnavailable(reason) from None
    except exc.TimeoutError:
        raise StoreUnavailable("every connection to it is busy") from None
