"""The `counterfoil` command. Each command imports what is heavy only when it runs."""

import sys
from typing import Annotated

import typer

from counterfoil import __version__
from counterfoil.cli import (
    demo,
    export,
    keys,
    ledger,
    logs,
    members,
    record,
    retention,
    runs,
    serve,
    sidecar,
    usage,
    verify,
    worker,
    workspaces,
)
from counterfoil.cli.terminal import printable
from counterfoil.errors import CounterfoilError


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"counterfoil {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A gateway that meters, records and proves every model call."""


def main() -> None:
    # Typer's tracebacks would print local variables, and so keys.
    app = typer.Typer(callback=_options, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    for command in (
        serve.serve,
        demo.demo,
        worker.worker,
        sidecar.sidecar,
        record.record,
        record.replay,
        logs.logs,
        usage.usage,
        export.export,
        verify.verify,
        retention.erase,
        retention.sweep,
    ):
        app.command()(command)
    for group in (keys, members, workspaces, runs, ledger):
        app.add_typer(group.commands(), name=group.__name__.rpartition(".")[2])
    app.command()(keys.recover_admin)
    try:
        app(prog_name="counterfoil")
    except CounterfoilError as error:
        sys.exit(f"counterfoil: {printable(str(error))}")
