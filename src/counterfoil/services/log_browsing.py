"""The log for someone who is waiting: pages, new rows and related rows, none of which reads all of it."""

from dataclasses import dataclass, replace

from counterfoil.clock import HOUR_US
from counterfoil.records.record import Caller
from counterfoil.services.log_query import LogQuery, PageSize, write_cursor
from counterfoil.services.log_rows import list_item
from counterfoil.services.logs import LogService
from counterfoil.services.scope import visible_rows
from counterfoil.store import logs
from counterfoil.store.database import Database
from counterfoil.store.details import DetailsCodec
from counterfoil.store.filters import LogFilter
from counterfoil.wire.jsontext import JsonObject

ROWS_SCANNED = 20_000
_MAX_CHILDREN = 100


class BrowseQuery(LogQuery):
    limit: PageSize | None = 50
    scans_after_id: int | None = None

    def as_filter(self) -> LogFilter:
        return replace(super().as_filter(), search_bodies=True, scans_after_id=self.scans_after_id)


@dataclass(frozen=True)
class Sheet:
    """Rows, newest first, with the cursors of the sheets on either side."""

    rows: list[JsonObject]
    last_id: int  # it lacks no row that was written up to this one
    newer: str | None = None
    older: str | None = None
    is_partly_searched: bool = False


class LogBrowser:
    def __init__(self, database: Database, reader: Caller) -> None:
        self._database = database
        self._reader = reader
        self._log = LogService(database, reader)

    def sheet(self, query: BrowseQuery, *, scans_all: bool = False) -> Sheet:
        last_id = self._log.last_id()
        unread = max(last_id - ROWS_SCANNED, 0) if query.search and not scans_all else 0
        found = self._log.listing(query.model_copy(update={"scans_after_id": unread}))
        rows, has_more = found["items"], found["has_more"]
        has_newer, has_older = (has_more, True) if query.before_cursor else (bool(query.cursor), has_more)
        newer = _cursor_at(rows[0]) if rows and has_newer else None
        older = _cursor_at(rows[-1]) if rows and has_older else None
        return Sheet(rows, last_id, newer, older, is_partly_searched=unread > 0)

    def written_since(self, query: BrowseQuery, seen_id: int) -> Sheet | None:
        """None if there are more than a sheet holds, or too many to look through."""
        if (last_id := self._log.last_id()) == seen_id:
            return Sheet([], last_id)
        if last_id - seen_id > ROWS_SCANNED:
            return None
        found = self._log.listing(query.model_copy(update={"after_id": seen_id}))
        return None if found["has_more"] else Sheet(found["items"][::-1], last_id)

    def total(self, query: BrowseQuery) -> int | None:
        """None unless the daily counts can tell."""
        wanted = visible_rows(self._reader, query.as_filter())
        if wanted.names_calls or wanted.endpoint_prefix or wanted.of_sdk_record:
            return None
        with self._database.read() as connection:
            return logs.count(connection, wanted)

    def children(self, parent: JsonObject) -> list[JsonObject]:
        """Oldest first. They have their parent's correlation id, and start at about its time, which an index finds."""
        start_us = _microseconds(parent)
        end_us = start_us + int(1000 * (parent["response_time_ms"] or 0)) + HOUR_US
        its = {"correlation_id": parent["correlation_id"], "parent_request_id": parent["request_id"]}
        wanted = visible_rows(self._reader, LogFilter(its, end_us=end_us))
        with self._database.read() as connection:
            rows = logs.oldest(connection, wanted, _MAX_CHILDREN, after=(start_us, 0))
        codec = DetailsCodec()
        return [list_item(row, codec.details(row["details"])) for row in rows]


def _cursor_at(row: JsonObject) -> str:
    return write_cursor((_microseconds(row), row["id"]))


def _microseconds(row: JsonObject) -> int:
    seconds: float = row["timestamp"]
    return round(seconds * 1_000_000)
