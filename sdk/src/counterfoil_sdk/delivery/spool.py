"""Records on their way to the backend, and the receipts of those that arrived."""

import hashlib
import json
import os
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from counterfoil_sdk.delivery.database import Database
from counterfoil_sdk.errors import SpoolError
from counterfoil_sdk.settings import Settings

LEASE_SECONDS = 2
COLUMNS = "id, client_id, client_seq, body, state, note, receipt"


class Row(NamedTuple):
    id: int
    record: dict[str, Any]
    state: str  # waiting, delivered or refused
    note: str | None
    receipt: dict[str, Any] | None


class SpoolCounts(NamedTuple):
    url: str
    ours: bool
    state: str
    records: int


class Spool:
    """One route's view of the file. A route is an API key and a backend, and is stored as their hash."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.database = Database(settings.spool_path)
        self._known_route: tuple[int, str] | None = None

    def add(self, record: Mapping[str, Any]) -> tuple[int, int]:
        """Saves a record under its client's next number. Returns the row's id and that number."""
        route, own_id = self._route
        client, limit = self._settings.client_id or own_id, self._settings.spool_max_rows
        with self.database.connected() as sql:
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
        raise SpoolError(f"the spool is full, with {limit:,} undelivered records: run `counterfoil-sdk doctor`")

    def oldest_waiting(self, limit: int) -> list[Row]:
        where = "state = 'waiting' AND route = ? AND due <= ? ORDER BY id LIMIT ?"
        return self._rows(where, self._route[0], time.time(), limit)

    def row(self, row_id: int) -> Row | None:
        return next(iter(self._rows("id = ?", row_id)), None)

    def newest_waiting_id(self) -> int:
        query = "SELECT coalesce(max(id), 0) FROM records WHERE state = 'waiting' AND route = ?"
        return int(self._run(query, self._route[0])[0][0])

    def waits_up_to(self, row_id: int) -> bool:
        return bool(self._rows("state = 'waiting' AND route = ? AND id <= ? LIMIT 1", self._route[0], row_id))

    def keep_receipts(self, receipts: Mapping[int, object]) -> None:
        self._run(
            f"WITH got (id, receipt) AS (VALUES {', '.join(['(?, ?)'] * len(receipts))}) "
            "UPDATE records SET state = 'delivered', delivered_at = ?, "
            "receipt = (SELECT receipt FROM got WHERE got.id = records.id) "
            "WHERE id IN (SELECT id FROM got) AND receipt IS NULL",
            *(value for row_id, receipt in receipts.items() for value in (row_id, json.dumps(receipt))),
            time.time(),
        )

    def refuse(self, row: Row, why: str) -> None:
        query = "UPDATE records SET state = 'refused', note = ? WHERE id = ? AND state = 'waiting'"
        self._run(query, _noted(row, why), row.id)

    def postpone(self, row: Row, seconds: float) -> None:
        self._run("UPDATE records SET due = ? WHERE id = ?", time.time() + seconds, row.id)

    def strip(self, row: Row, keys: set[str], why: str) -> Row:
        """Takes metadata out of a record for good, so that every resend is the same. The note keeps the values."""
        metadata = dict(row.record["event_metadata"])
        removed = {key: metadata.pop(key) for key in sorted(keys)}
        record = row.record | {"event_metadata": metadata}
        note = _noted(row, f"sent without {json.dumps(removed)} after {why}")
        query = "UPDATE records SET body = ?, note = ? WHERE id = ? AND state != 'delivered'"
        self._run(query, json.dumps(record), note, row.id)
        return row._replace(record=record, note=note)

    def lease(self, sender: str) -> bool:
        """Whether it is this sender's turn. Two at once would only waste requests: a resend is safe."""
        with self.database.connected() as sql:
            taken = sql.execute(
                "UPDATE routes SET sender = :sender, leased_at = :now "
                "WHERE id = :route AND (sender = :sender OR abs(:now - leased_at) > :seconds)",
                {"sender": sender, "now": time.time(), "route": self._route[0], "seconds": LEASE_SECONDS},
            )
            return taken.rowcount > 0

    def release(self, sender: str) -> None:
        self._run("UPDATE routes SET sender = NULL, leased_at = 0 WHERE sender = ?", sender)

    def expire_receipts(self) -> None:
        """By age, and the oldest beyond the row limit. Those of the last minute may still be awaited."""
        now, settings = time.time(), self._settings
        self._run("DELETE FROM records WHERE delivered_at < ?", now - settings.spool_receipt_ttl)
        self._run(
            "DELETE FROM records WHERE delivered_at < ? AND id <= (SELECT max(id) FROM records) - ?",
            now - 60,
            settings.spool_max_rows,
        )

    def enforcement(self) -> str | None:
        """The workspace's setting as last read: "" if it has none, None if it was never read."""
        setting: str | None = self._run("SELECT enforcement FROM routes WHERE id = ?", self._route[0])[0][0]
        return setting

    def keep_enforcement(self, setting: str) -> None:
        self._run("UPDATE routes SET enforcement = ? WHERE id = ?", setting, self._route[0])

    def tallies(self) -> list[SpoolCounts]:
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
        """Each route has a client id of its own, so that no workspace sees another's records as gaps."""
        url = self._settings.backend_url
        fingerprint = hashlib.sha256(f"{url} {self._settings.api_key}".encode()).hexdigest()
        insert = "INSERT OR IGNORE INTO routes (fingerprint, url, client_id) VALUES (?, ?, ?)"
        self._run(insert, fingerprint, url, os.urandom(16).hex())
        route, client_id = self._run("SELECT id, client_id FROM routes WHERE fingerprint = ?", fingerprint)[0]
        return route, client_id

    def _run(self, query: str, *values: object) -> list[Any]:
        with self.database.connected() as sql:
            return sql.execute(query, values).fetchall()

    def _rows(self, where: str, *values: object) -> list[Row]:
        return [
            Row(
                id,
                json.loads(body) | {"client_id": client, "client_seq": seq},
                state,
                note,
                receipt and json.loads(receipt),
            )
            for id, client, seq, body, state, note, receipt in self._run(
                f"SELECT {COLUMNS} FROM records WHERE {where}", *values
            )
        ]


def _noted(row: Row, text: str) -> str:
    return row.note if row.note and text in row.note else "; ".join(filter(None, [row.note, text]))
