"""`counterfoil logs`."""

import sys
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.cli.log_view import call_table, describe, table_row
from counterfoil.cli.options import AsJson, DatabaseUrl, DataDir, checked, existing_database
from counterfoil.cli.terminal import print_json
from counterfoil.wire.jsontext import JsonObject

if TYPE_CHECKING:
    from counterfoil.services.log_query import LogQuery
    from counterfoil.services.logs import LogService

_FOLLOW_SECONDS = 0.25


def _filter(about: str, *flags: str) -> typer.models.OptionInfo:
    option: typer.models.OptionInfo = typer.Option(*flags, help=about, rich_help_panel="Filters")
    return option


def logs(
    context: typer.Context,
    request_id: Annotated[str | None, typer.Argument(help="Show this call whole, or `last` for the newest.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing calls as they end.")] = False,
    limit: Annotated[int, typer.Option("--limit", "-n", min=1, metavar="N", help="How many calls to list.")] = 20,
    as_json: AsJson = False,
    search: Annotated[str | None, _filter("Text in the ids, names, error or bodies.")] = None,
    start_date: Annotated[
        str | None, _filter("An ISO date or time, in UTC unless it says otherwise.", "--since")
    ] = None,
    end_date: Annotated[str | None, _filter("Likewise. A date covers that whole day.", "--until")] = None,
    status_code: Annotated[int | None, _filter("The status code.", "--status")] = None,
    outcome: Annotated[str | None, _filter("success, failure, error or interrupted.")] = None,
    log_type: Annotated[str | None, _filter("endpoint for model calls, or audit.")] = None,
    model: Annotated[str | None, _filter("The model, as the client named it.")] = None,
    provider: Annotated[str | None, _filter("The provider's name.")] = None,
    api_key: Annotated[str | None, _filter("The key's name.", "--key")] = None,
    user: Annotated[str | None, _filter("The member's name.")] = None,
    endpoint: Annotated[str | None, _filter("The start of the path.")] = None,
    correlation_id: Annotated[str | None, _filter("The x-correlation-id of the calls.")] = None,
    session_id: Annotated[str | None, _filter("The session of a coding agent.")] = None,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """List the latest calls, or show one as a conversation."""
    from counterfoil.services.log_query import LogQuery
    from counterfoil.services.logs import LogService
    from counterfoil.services.scope import OPERATOR

    filters = {field: value for field, value in context.params.items() if field in LogQuery.model_fields}
    query = checked(context, LogQuery, **filters | {"limit": None})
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
