"""`counterfoil sweep` and `counterfoil erase`."""

from typing import Annotated

import typer

from counterfoil.cli.options import AsJson, DatabaseUrl, DataDir, checked
from counterfoil.cli.sources import operator_context
from counterfoil.cli.terminal import counted, print_json
from counterfoil.core.errors import ConfigError


def sweep(as_json: AsJson = False, data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Delete what is past its retention now. The server does so once a day."""
    from counterfoil.logs.retention import RetentionService

    swept = RetentionService(operator_context(data_dir, database_url)).sweep()
    if as_json:
        return print_json(swept)
    return print("Deleted: " + ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in swept.items()))


def erase(
    context: typer.Context,
    request_id: Annotated[str | None, typer.Option("--call", help="A request id.")] = None,
    run: Annotated[str | None, typer.Option(help="A correlation id, or the session of a coding agent.")] = None,
    member: Annotated[str | None, typer.Option(help="A member's name.")] = None,
    as_json: AsJson = False,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Erase the requests and replies of one call, run or member, for good. Their rows and costs stay."""
    from counterfoil.logs.retention import Erasure, RetentionService

    if (request_id, run, member).count(None) != 2:
        raise ConfigError("Give one of --call, --run and --member.")
    erasure = checked(context, Erasure, request_id=request_id, run=run, member=member)
    done = RetentionService(operator_context(data_dir, database_url)).erase(erasure)
    if as_json:
        return print_json(done)
    return print(f"Erased the content of {counted(done['erased'], 'call')}. {done['note'] or ''}".rstrip())
