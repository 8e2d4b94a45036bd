"""Reading the log, within what the reader may see."""

from counterfoil.errors import HttpError
from counterfoil.records.record import Caller
from counterfoil.services.cache_misses import cache_miss
from counterfoil.services.log_query import LogQuery, read_cursor, write_cursor
from counterfoil.services.log_rows import StoredRow, list_item, whole_row
from counterfoil.services.scope import visible_rows
from counterfoil.services.tool_content import SHOWN_AS, as_metadata
from counterfoil.store import logs
from counterfoil.store.content import read_content
from counterfoil.store.database import Database, counter_value
from counterfoil.store.details import DetailsCodec
from counterfoil.store.filters import LogFilter
from counterfoil.wire.jsontext import JsonObject


class LogService:
    def __init__(self, database: Database, reader: Caller) -> None:
        self._database = database
        self._reader = reader

    def listing(self, query: LogQuery) -> JsonObject:
        wanted, size = self._scoped(query.as_filter()), query.size
        page = total = None
        with self._database.read() as connection:
            # One row more than asked for tells whether there are more.
            if query.is_paged:
                page = query.page or 1
                rows = logs.newest(connection, wanted, size + 1, offset=(page - 1) * size)
                total = len(rows) if page == 1 and len(rows) <= size else logs.count(connection, wanted)
            elif query.after_id is not None:
                rows = logs.written_after(connection, wanted, size + 1, last_id=query.after_id)
            elif query.before_cursor:
                rows = logs.oldest(
                    connection, wanted, size + 1, after=read_cursor(query.before_cursor, "before_cursor")
                )
            else:
                before = read_cursor(query.cursor, "cursor") if query.cursor else None
                rows = logs.newest(connection, wanted, size + 1, before=before)
        has_more, rows = len(rows) > size, rows[:size]
        gives_cursor = has_more and not query.is_paged and query.after_id is None
        next_cursor = write_cursor((rows[-1]["timestamp_us"], rows[-1]["id"])) if gives_cursor else None
        if query.before_cursor and query.after_id is None:
            rows.reverse()
        codec = DetailsCodec()
        items = [list_item(row, codec.details(row["details"])) for row in rows]
        self._add_tool_content([item for item in items if item["log_type"] in SHOWN_AS])
        return {
            "items": items,
            "total": total,
            "page": page,
            "page_size": size,
            "next_cursor": next_cursor,
            "has_more": has_more,
        }

    def newest(self, query: LogQuery, limit: int) -> list[JsonObject]:
        rows: list[JsonObject] = self.listing(query.model_copy(update={"page": 1, "page_size": limit}))["items"]
        return rows

    def row(self, request_id: str) -> JsonObject:
        row = self.find(request_id)
        with self._database.read() as connection:
            content = read_content(connection, row["id"])
            shown = whole_row(row, DetailsCodec().details(row["details"]), content)
            return shown | {"cache_miss": cache_miss(connection, row, content)}

    def find(self, request_id: str) -> StoredRow:
        wanted = self._scoped(LogFilter({"request_id": request_id}))
        with self._database.read() as connection:
            if request_id.isprintable() and (rows := logs.newest(connection, wanted, 1)):
                return rows[0]
        raise no_such_row()

    def stats(self) -> JsonObject:
        everything = self._scoped(LogFilter({"log_type": ("endpoint", "mcp", "web_search")}))
        with self._database.read() as connection:
            latest = logs.newest(connection, everything, 1)
            total = logs.count(connection, everything)
        return {"latest_timestamp": latest[0]["timestamp_us"] / 1_000_000 if latest else None, "total": total}

    def last_id(self) -> int:
        with self._database.read() as connection:
            return counter_value(connection, "records")

    def _add_tool_content(self, items: list[JsonObject]) -> None:
        if not items:
            return
        with self._database.read() as connection:
            for item in items:
                content = read_content(connection, item["id"])
                item["log_metadata"] |= as_metadata(item["log_type"], content, listed=True)

    def _scoped(self, wanted: LogFilter) -> LogFilter:
        return visible_rows(self._reader, wanted)


def no_such_row() -> HttpError:
    return HttpError(404, "log_not_found", "There is no log row with that request id.")
