"""Rebuilds a spool that SQLite finds damaged, from every row that can still be read."""

import sqlite3
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from counterfoil_sdk.errors import SpoolError, log
from counterfoil_sdk.files import create_once

_MAX_UNREADABLE = 100_000  # ids in a row, after which no older record is looked for
_BUSY = (sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED)


def is_damage(error: sqlite3.DatabaseError) -> bool:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF == sqlite3.SQLITE_CORRUPT


def damaged_copies(path: Path) -> list[Path]:
    return sorted(each for each in path.parent.glob("*.damaged") if each.name.startswith(f"{path.name}."))


def rebuild(spool: sqlite3.Connection, path: Path, schema: str) -> None:
    """Keep a copy of the damaged spool, and overwrite it through SQLite, as other processes may have it open."""
    version = _read(spool, "PRAGMA data_version")
    copy = path.with_name(f"{path.name}.{time.time_ns()}.damaged")
    with closing(sqlite3.connect("", isolation_level=None)) as fresh:  # a temporary file
        fresh.executescript(schema)
        _salvage(spool, fresh)
        create_once(copy, b"")
        with closing(sqlite3.connect(copy)) as kept:
            spool.backup(kept, progress=_fail_if_busy)
        if _read(spool, "PRAGMA data_version") != version:
            copy.unlink()
            return  # another process has written to it, or rebuilt it. If it is still damaged, the next use retries
        fresh.backup(spool, progress=_fail_if_busy)
    log.error("counterfoil: the spool was damaged. Its readable records are kept, and the old file is %s", copy)


def _salvage(spool: sqlite3.Connection, fresh: sqlite3.Connection) -> None:
    newest = _read(spool, "SELECT seq FROM sqlite_sequence") or _read(spool, "SELECT coalesce(max(id), 0) FROM records")
    if not newest:
        raise SpoolError("the spool is damaged beyond repair: move it away, and a new one is made")
    fresh.execute("BEGIN")
    fresh.executemany("INSERT OR IGNORE INTO routes VALUES (?, ?, ?, ?, ?, NULL, 0)", _routes(spool))
    fresh.executemany(f"INSERT OR IGNORE INTO records VALUES ({', '.join('?' * 10)})", _records(spool, newest[0][0]))
    # A lost route keeps its id, or the next key to take that id would send records that are not its own.
    fresh.execute(
        "INSERT OR IGNORE INTO routes (id, fingerprint, url, client_id) SELECT route, route, '?', '' FROM records"
    )
    fresh.execute("REPLACE INTO counters SELECT client_id, max(client_seq) FROM records GROUP BY client_id")
    fresh.executemany("REPLACE INTO counters VALUES (?, ?)", _read(spool, "SELECT * FROM counters"))
    lost = _read(spool, "SELECT lost FROM totals") or [(0,)]
    undelivered = "SELECT count(*) FROM records WHERE state != 'delivered'"
    fresh.execute(f"UPDATE totals SET lost = ?, undelivered = ({undelivered})", lost[0])
    fresh.execute("DELETE FROM sqlite_sequence")
    fresh.execute("INSERT INTO sqlite_sequence VALUES ('records', ?)", newest[0])
    fresh.execute("COMMIT")


def _routes(spool: sqlite3.Connection) -> list[Any]:
    # The index of fingerprints is a second copy of what matters: which key each route belongs to.
    from_index = "SELECT id, fingerprint, '?', lower(hex(randomblob(16))), NULL FROM routes ORDER BY fingerprint"
    return _read(spool, "SELECT id, fingerprint, url, client_id, enforcement FROM routes") or _read(spool, from_index)


def _records(spool: sqlite3.Connection, row_id: int) -> Iterator[Any]:
    """Yield the readable records from this id down. Each is looked up alone, as a scan would end at the damage."""
    unreadable = 0
    while row_id > 0 and unreadable < _MAX_UNREADABLE:
        found = _read(spool, "SELECT * FROM records WHERE id <= ? ORDER BY id DESC LIMIT 1", row_id)
        yield from found
        row_id, unreadable = (min(found[0][0], row_id) - 1, 0) if found else (row_id - 1, unreadable + 1)


def _read(spool: sqlite3.Connection, query: str, *values: object) -> list[Any]:
    """Return a query's rows, or none if they are damaged."""
    try:
        return spool.execute(query, values).fetchall()
    except sqlite3.DatabaseError as error:
        if is_damage(error):
            return []
        raise


def _fail_if_busy(status: int, _remaining: int, _total: int) -> None:
    """Stop a backup that found a lock taken, which would otherwise retry for ever."""
    if status in _BUSY:
        raise SpoolError("the spool is damaged, and too busy to be rebuilt")
