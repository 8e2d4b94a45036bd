"""The spool's SQLite file: its layout, and a connection that is safe under threads and fork."""

import sqlite3
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from counterfoil_sdk.errors import SpoolError
from counterfoil_sdk.files import create_once
from counterfoil_sdk.forks import at_fork

FORMAT = 1
APPLICATION_ID = int.from_bytes(b"CFSP")
BUSY_SECONDS = 5

# Triggers keep the counts, so every change is one statement and no lock is held while Python runs.
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS totals (undelivered INTEGER NOT NULL, lost INTEGER NOT NULL);
INSERT INTO totals SELECT 0, 0 WHERE NOT EXISTS (SELECT * FROM totals);
CREATE TABLE IF NOT EXISTS routes (
    id INTEGER PRIMARY KEY, fingerprint TEXT NOT NULL UNIQUE, url TEXT NOT NULL, client_id TEXT NOT NULL,
    enforcement TEXT, sender TEXT, leased_at REAL NOT NULL DEFAULT 0
);
CREATE TABLE IF NOT EXISTS counters (client_id TEXT PRIMARY KEY, last INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE IF NOT EXISTS records (
    id INTEGER PRIMARY KEY AUTOINCREMENT, route INTEGER NOT NULL, client_id TEXT NOT NULL, client_seq INTEGER NOT NULL,
    body TEXT NOT NULL, state TEXT NOT NULL DEFAULT 'waiting', due REAL NOT NULL DEFAULT 0,
    note TEXT, receipt TEXT, delivered_at REAL
);
CREATE INDEX IF NOT EXISTS by_state ON records (state, route);
CREATE INDEX IF NOT EXISTS by_delivery ON records (delivered_at) WHERE delivered_at IS NOT NULL;
CREATE TRIGGER IF NOT EXISTS added AFTER INSERT ON records BEGIN
    INSERT OR REPLACE INTO counters VALUES (new.client_id, new.client_seq);
    UPDATE totals SET undelivered = undelivered + 1;
END;
CREATE TRIGGER IF NOT EXISTS delivered AFTER UPDATE OF state ON records
WHEN new.state = 'delivered' AND old.state != 'delivered' BEGIN
    UPDATE totals SET undelivered = undelivered - 1;
END;
CREATE TRIGGER IF NOT EXISTS discarded AFTER DELETE ON records WHEN old.state != 'delivered' BEGIN
    UPDATE totals SET undelivered = undelivered - 1;
END;
PRAGMA application_id = {APPLICATION_ID};
PRAGMA user_version = {FORMAT};
COMMIT;
"""


class Database:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        # Re-entrant, because the garbage collector may end an abandoned stream at any point.
        self._lock = threading.RLock()
        self._forking: set[int] = set()
        at_fork(before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._in_child)

    @contextmanager
    def connected(self) -> Iterator[sqlite3.Connection]:
        """Every failure inside becomes a SpoolError."""
        if not self._lock.acquire(timeout=BUSY_SECONDS):
            raise SpoolError(f"the spool {self.path} is busy")
        try:
            self._connection = self._connection or self._open()
            yield self._connection
        except (sqlite3.Error, OSError) as error:
            raise SpoolError(f"the spool {self.path} cannot be used: {error}") from error
        finally:
            self._lock.release()

    def close(self) -> None:
        """The next use opens it again."""
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def _open(self) -> sqlite3.Connection:
        create_once(self.path, b"")
        connection = sqlite3.connect(self.path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        try:
            self._prepare(connection)
        except BaseException:
            connection.close()
            raise
        return connection

    def _prepare(self, connection: sqlite3.Connection) -> None:
        application, version, tables = connection.execute(
            "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        ).fetchone()
        if tables and application != APPLICATION_ID:
            raise SpoolError(f"{self.path} is another program's database, not a spool")
        if tables and version != FORMAT:
            raise SpoolError(f"the spool {self.path} has format {version}, and this SDK reads format {FORMAT}")
        connection.execute("PRAGMA synchronous = NORMAL")
        if not tables:
            self.path.chmod(0o600)
            _use_write_ahead_log(connection)
            connection.executescript(SCHEMA)

    def _before_fork(self) -> None:
        # A child that inherits an open SQLite connection can corrupt the file.
        self._lock.acquire()
        self._forking.add(threading.get_ident())
        self.close()

    def _after_fork(self) -> None:
        if threading.get_ident() in self._forking:  # not so if another thread made this object during the fork
            self._forking.clear()
            self._lock.release()

    def _in_child(self) -> None:
        self._lock, self._forking = threading.RLock(), set()


def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    # SQLite does not wait for this lock itself, and processes that start together all want it.
    deadline = time.monotonic() + BUSY_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL").fetchall()
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)
