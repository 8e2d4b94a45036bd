"""`counterfoil sweep` and `counterfoil erase`."""

from typing import Annotated

import typer

from counterfoil.cli.options import AsJson, DatabaseUrl, DataDir, checked
from counterfoil.cli.sources import operator_context
from counterfoil.cli.terminal import counted, print_json
from counterfoil.core.errors import ConfigError


def sweep(as_json: AsJson = False, data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Delete everything that is past its retention now. The server does this once a day."""
    from counterfoil.logs.retention import RetentionService

    counts = RetentionService(operator_context(data_dir, database_url)).sweep()
    if as_json:
        return print_json(counts)
    return print("Deleted: " + ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts.items()))


def erase(
    context: typer.Context,
    request_id: Annotated[str | None, typer.Option("--call", help="A request id.")] = None,
    run: Annotated[str | None, typer.Option(help="A correlation id, or the session of a coding agent.")] = None,
    member: Annotated[str | None, typer.Option(help="A member's name.")] = None,
    as_json: AsJson = False,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Permanently erase the requests and responses of one call, run or member. Their rows and costs are kept."""
    from counterfoil.logs.retention import Erasure, RetentionService

    if (request_id, run, member).count(None) != 2:
        raise ConfigError("Give one of --call, --run and --member.")
    erasure = checked(context, Erasure, request_id=request_id, run=run, member=member)
    result = RetentionService(operator_context(data_dir, database_url)).erase(erasure)
    if as_json:
        return print_json(result)
    return print(f"Erased the content of {counted(result['erased'], 'call')}. {result['note'] or ''}".rstrip())
