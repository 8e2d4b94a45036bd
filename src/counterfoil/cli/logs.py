"""`counterfoil logs`."""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.cli import filters
from counterfoil.cli.log_view import call_table, describe, table_row
from counterfoil.cli.options import AsJson, DatabaseUrl, DataDir, existing_database
from counterfoil.cli.terminal import print_json
from counterfoil.wire.jsontext import JsonObject

if TYPE_CHECKING:
    from counterfoil.services.log_query import LogQuery
    from counterfoil.services.logs import LogService

_FOLLOW_SECONDS = 0.25


def logs(
    context: typer.Context,
    request_id: Annotated[str | None, typer.Argument(help="Show this call whole, or `last` for the newest.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing calls as they end.")] = False,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="How many calls to list.")] = 20,
    as_json: AsJson = False,
    search: Annotated[str | None, filters.option("Text in the ids, names or error, or words in the bodies.")] = None,
    content: Annotated[str | None, filters.option("Words in the bodies. Quicker than --search.")] = None,
    start_date: filters.Since = None,
    end_date: filters.Until = None,
    status_code: Annotated[int | None, filters.option("The status code.", "--status")] = None,
    outcome: Annotated[str | None, filters.option("success, failure, error or interrupted.")] = None,
    log_type: filters.LogType = None,
    model: filters.Model = None,
    provider: filters.Provider = None,
    workspace: filters.Workspace = None,
    user: filters.User = None,
    api_key: filters.Key = None,
    tag: filters.Tag = None,
    endpoint: Annotated[str | None, filters.option("The start of the path.")] = None,
    run: filters.Run = None,
    correlation_id: Annotated[str | None, filters.option("The x-correlation-id of the calls.")] = None,
    session_id: Annotated[str | None, filters.option("The session of a coding agent.")] = None,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """List the latest calls, or show one as a conversation."""
    from counterfoil.services.log_query import LogQuery
    from counterfoil.services.logs import LogService
    from counterfoil.services.scope import OPERATOR

    query = filters.query_of(context, LogQuery, "limit")
    service = LogService(existing_database(data_dir, database_url), OPERATOR)
    if request_id is not None:
        if request_id == "last" and (newest := _newest(service, query, 1)):
            request_id = newest[0]["request_id"]
        row = service.row(request_id)
        return print_json(row) if as_json else print(describe(row))

    last_id = service.last_id()
    rows = _newest(service, query, limit)
    if as_json and not follow:
        return print_json(rows)
    if not rows and not follow:
        return print("No calls found.", file=sys.stderr)
    table = call_table()
    so_far = [row for row in reversed(rows) if row["id"] <= last_id or not follow]
    for batch in _followed(service, query, so_far, last_id) if follow else [so_far]:
        if as_json:
            for row in batch:
                print_json(row, one_line=True)
        else:
            table.print(map(table_row, batch))
    return None


def _newest(service: "LogService", query: "LogQuery", limit: int) -> list[JsonObject]:
    listing = service.listing(query.model_copy(update={"page": 1, "page_size": limit}))
    rows: list[JsonObject] = listing["items"]
    return rows


def _followed(
    service: "LogService", query: "LogQuery", rows: list[JsonObject], last_id: int
) -> Iterator[list[JsonObject]]:
    while True:
        yield rows
        if not rows:
            time.sleep(_FOLLOW_SECONDS)
        rows = service.listing(query.model_copy(update={"after_id": last_id, "limit": 200}))["items"]
        last_id = rows[-1]["id"] if rows else last_id
