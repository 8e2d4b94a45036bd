"""The spool: a SQLite file of records that wait to be sent, and the receipts of those that were delivered."""

import hashlib
import json
import math
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from counterfoil_sdk.delivery.repair import is_damage, rebuild
from counterfoil_sdk.delivery.worker import at_fork
from counterfoil_sdk.errors import SpoolError, log
from counterfoil_sdk.files import create_once
from counterfoil_sdk.settings import Settings

T = TypeVar("T")

LEASE_SECONDS = 2
DAMAGED = "it is damaged in the spool"
COLUMNS = "id, client_id, client_seq, body, state, note, receipt"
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


class Row(NamedTuple):
    """One record in the spool, with its delivery state."""

    id: int
    record: dict[str, Any]
    state: str  # waiting, delivered or refused
    note: str | None
    receipt: dict[str, Any] | None
    is_damaged: bool = False  # then `record` has only a stand-in for its event id


class SpoolCounts(NamedTuple):
    """The number of records in one state for one route."""

    url: str
    ours: bool
    state: str
    records: int


class Spool:
    """The spool's records for one route. A route is an API key and a backend URL, stored as their hash."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.database = Database(settings.spool_path)
        self._known_route: tuple[int, str] | None = None

    def add(self, record: Mapping[str, Any]) -> tuple[int, int]:
        """Save a record under its client's next sequence number. Return the row's id and that number."""
        route, own_id = self._route
        client = self._settings.client_id or own_id
        # In the other modes the call was let in while there was room, so its record is kept in any case.
        limit = self._settings.spool_max_rows if self._settings.spool_full == "warn" else math.inf

        def insert(sql: sqlite3.Connection) -> tuple[int, int]:
            added = sql.execute(
                "INSERT INTO records (route, client_id, client_seq, body) "
                "SELECT :route, :client, coalesce((SELECT last FROM counters WHERE client_id = :client), 0) + 1, :body "
                "WHERE (SELECT undelivered FROM totals) < :limit",
                {"route": route, "client": client, "body": json.dumps(record), "limit": limit},
            )
            if added.rowcount:
                found = sql.execute("SELECT id, client_seq FROM records WHERE id = ?", [added.lastrowid]).fetchall()
                return found[0][0], found[0][1]
            # The lost record still takes a number, so that the backend sees the gap.
            sql.execute(
                "INSERT INTO counters VALUES (?, 1) ON CONFLICT (client_id) DO UPDATE SET last = last + 1", [client]
            )
            sql.execute("UPDATE totals SET lost = lost + 1")
            raise SpoolError(self.full_message)

        return self.database.run(insert)

    def is_full(self) -> bool:
        return bool(self._run("SELECT undelivered >= ? FROM totals", self._settings.spool_max_rows)[0][0])

    @property
    def full_message(self) -> str:
        limit = self._settings.spool_max_rows
        return f"the spool is full, with {limit:,} undelivered records: run `counterfoil-sdk doctor`"

    def oldest_waiting(self, limit: int) -> list[Row]:
        """Return the next records to send. Damaged ones are set aside, so that they hold up no others."""
        where = "state = 'waiting' AND route = ? AND due <= ? ORDER BY id LIMIT ?"
        rows = self._rows(where, self._route[0], time.time(), limit)
        for row in rows:
            if row.is_damaged:
                self.refuse(row, DAMAGED)
                log.error("counterfoil: a record cannot be sent, as %s: run `counterfoil-sdk doctor`", DAMAGED)
        return [row for row in rows if not row.is_damaged]

    def row(self, row_id: int) -> Row | None:
        return next(iter(self._rows("id = ?", row_id)), None)

    def newest_waiting_id(self) -> int:
        query = "SELECT coalesce(max(id), 0) FROM records WHERE state = 'waiting' AND route = ?"
        return int(self._run(query, self._route[0])[0][0])

    def waits_up_to(self, row_id: int) -> bool:
        return bool(self._rows("state = 'waiting' AND route = ? AND id <= ? LIMIT 1", self._route[0], row_id))

    def save_receipts(self, receipts: Mapping[int, object]) -> None:
        self._run(
            f"WITH got (id, receipt) AS (VALUES {', '.join(['(?, ?)'] * len(receipts))}) "
            "UPDATE records SET state = 'delivered', delivered_at = ?, "
            "receipt = (SELECT receipt FROM got WHERE got.id = records.id) "
            "WHERE id IN (SELECT id FROM got) AND receipt IS NULL",
            *(value for row_id, receipt in receipts.items() for value in (row_id, json.dumps(receipt))),
            time.time(),
        )

    def refuse(self, row: Row, reason: str) -> None:
        query = "UPDATE records SET state = 'refused', note = ? WHERE id = ? AND state = 'waiting'"
        self._run(query, _append_note(row, reason), row.id)

    def postpone(self, row: Row, seconds: float) -> None:
        self._run("UPDATE records SET due = ? WHERE id = ?", time.time() + seconds, row.id)

    def strip(self, row: Row, keys: set[str], reason: str) -> Row:
        """Remove metadata from a record permanently, so that every resend is the same. The note keeps the values."""
        metadata = dict(row.record["event_metadata"])
        removed = {key: metadata.pop(key) for key in sorted(keys)}
        record = row.record | {"event_metadata": metadata}
        note = _append_note(row, f"sent without {json.dumps(removed)} after {reason}")
        query = "UPDATE records SET body = ?, note = ? WHERE id = ? AND state != 'delivered'"
        self._run(query, json.dumps(record), note, row.id)
        return row._replace(record=record, note=note)

    def lease(self, sender: str) -> bool:
        """Try to become the route's only sender. Two at once would only waste requests, as a resend is safe."""
        statement = (
            "UPDATE routes SET sender = :sender, leased_at = :now "
            "WHERE id = :route AND (sender = :sender OR abs(:now - leased_at) > :seconds)"
        )
        values = {"sender": sender, "now": time.time(), "route": self._route[0], "seconds": LEASE_SECONDS}
        return self.database.run(lambda sql: sql.execute(statement, values).rowcount > 0)

    def release(self, sender: str) -> None:
        self._run("UPDATE routes SET sender = NULL, leased_at = 0 WHERE sender = ?", sender)

    def expire_receipts(self) -> None:
        """Delete receipts that are too old, or beyond the row limit and too old for a caller to be waiting."""
        now, settings = time.time(), self._settings
        self._run("DELETE FROM records WHERE delivered_at < ?", now - settings.spool_receipt_ttl)
        statement = "DELETE FROM records WHERE delivered_at < ? AND id <= (SELECT max(id) FROM records) - ?"
        self._run(statement, now - 60, settings.spool_max_rows)

    def enforcement(self) -> str | None:
        """Return the workspace's mode as last read: "" if it has none, None if it was never read."""
        setting: str | None = self._run("SELECT enforcement FROM routes WHERE id = ?", self._route[0])[0][0]
        return setting

    def save_enforcement(self, setting: str) -> None:
        self._run("UPDATE routes SET enforcement = ? WHERE id = ?", setting, self._route[0])

    def counts_by_route(self) -> list[SpoolCounts]:
        query = (
            "SELECT url, route = ?, state, count(*) FROM records JOIN routes ON routes.id = route GROUP BY state, route"
        )
        return [SpoolCounts(*found) for found in self._run(query, self._route[0])]

    def lost(self) -> int:
        return int(self._run("SELECT lost FROM totals")[0][0])

    def refused(self) -> list[Row]:
        return self._rows("state = 'refused' AND route = ? ORDER BY id", self._route[0])

    def newest_stripped(self, limit: int) -> list[Row]:
        where = "state = 'delivered' AND route = ? AND note LIKE '%sent without%' ORDER BY id DESC LIMIT ?"
        return self._rows(where, self._route[0], limit)

    def requeue(self, row: Row) -> None:
        self._run("UPDATE records SET state = 'waiting', due = 0 WHERE id = ? AND state = 'refused'", row.id)

    def discard(self, row: Row) -> None:
        self._run("DELETE FROM records WHERE id = ? AND state = 'refused'", row.id)

    @property
    def _route(self) -> tuple[int, str]:
        self._known_route = self._known_route or self._find_route()
        return self._known_route

    def _find_route(self) -> tuple[int, str]:
        """Return the route's id and its own client id, which keeps other workspaces' records from looking like gaps."""
        url = self._settings.backend_url
        fingerprint = hashlib.sha256(f"{url} {self._settings.api_key}".encode()).hexdigest()
        insert = "INSERT OR IGNORE INTO routes (fingerprint, url, client_id) VALUES (?, ?, ?)"
        self._run(insert, fingerprint, url, os.urandom(16).hex())
        route, client_id = self._run("SELECT id, client_id FROM routes WHERE fingerprint = ?", fingerprint)[0]
        return route, client_id

    def _run(self, query: str, *values: object) -> list[Any]:
        return self.database.run(lambda sql: sql.execute(query, values).fetchall())

    def _rows(self, where: str, *values: object) -> list[Row]:
        rows, query = [], f"SELECT {COLUMNS} FROM records WHERE {where}"
        for row_id, client, seq, body, state, note, receipt in self._run(query, *values):
            record = _json_object(body)
            is_damaged = not (record and isinstance(record.get("event_id"), str))
            record = {"event_id": f"damaged-{row_id}"} if record is None or is_damaged else record
            record |= {"client_id": client, "client_seq": seq}
            rows.append(Row(row_id, record, state, note, _json_object(receipt), is_damaged))
        return rows


def _json_object(text: object) -> dict[str, Any] | None:
    """Decode a stored object, or return None if it is absent or damaged. What was written is ASCII."""
    with suppress(ValueError):
        if isinstance(text, str) and text.isascii() and isinstance(value := json.loads(text), dict):
            return value
    return None


def _append_note(row: Row, text: str) -> str:
    return row.note if row.note and text in row.note else "; ".join(filter(None, [row.note, text]))


class Database:
    """A connection to the spool's file that is safe across threads and forks."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._connection: sqlite3.Connection | None = None
        # Re-entrant, because the garbage collector may end an abandoned stream at any point.
        self._lock = threading.RLock()
        self._forking: set[int] = set()
        at_fork(before=self._before_fork, after_in_parent=self._after_fork, after_in_child=self._in_child)

    @contextmanager
    def connected(self) -> Iterator[sqlite3.Connection]:
        """Lock and yield the connection. SQLite and file errors are raised as SpoolError."""
        if not self._lock.acquire(timeout=BUSY_SECONDS):
            raise SpoolError(f"the spool {self.path} is busy")
        try:
            self._connection = self._connection or self._open()
            yield self._connection
        except (sqlite3.Error, OSError) as error:
            raise SpoolError(f"the spool {self.path} cannot be used: {error}") from error
        finally:
            self._lock.release()

    def run(self, step: Callable[[sqlite3.Connection], T]) -> T:
        """Run a step on the connection. If SQLite finds the file damaged, rebuild it and run the step again."""
        with self.connected() as sql:
            try:
                return step(sql)
            except sqlite3.DatabaseError as error:
                if not is_damage(error):
                    raise
            rebuild(sql, self.path, SCHEMA)
            return step(sql)

    def close(self) -> None:
        """Close the connection. The next use reopens it."""
        with self._lock:
            if self._connection:
                self._connection.close()
            self._connection = None

    def _open(self) -> sqlite3.Connection:
        create_once(self.path, b"")
        connection = sqlite3.connect(self.path, BUSY_SECONDS, isolation_level=None, check_same_thread=False)
        connection.text_factory = lambda text: text.decode(errors="replace")  # a damaged row must not fail a query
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
        if threading.get_ident() in self._forking:  # false if another thread made this object during the fork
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
