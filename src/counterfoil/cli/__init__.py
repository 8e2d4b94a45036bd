"""The `counterfoil` command, with a module for each command or group.

The help imports all of these modules, so each command imports its heavy dependencies only when it runs.
"""

import sys
from collections import Counter
from pkgutil import resolve_name
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from counterfoil import __version__
from counterfoil.cli.terminal import printable
from counterfoil.core.errors import CounterfoilError


def _print_version(is_set: bool) -> None:
    if is_set:
        print(f"counterfoil {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """A gateway that meters, records and proves every model call."""


# Each is a module of this package and a function in it.
_COMMANDS = {
    "serve": "serve:serve",
    "demo": "serve:demo",
    "worker": "serve:worker",
    "sidecar": "serve:sidecar",
    "record": "record:record",
    "replay": "record:replay",
    "login": "login:login",
    "logs": "logs:logs",
    "usage": "logs:usage",
    "statement": "statement:statement",
    "reconcile": "reconcile:reconcile",
    "reprice": "adjustments:reprice",
    "adjust": "adjustments:adjust",
    "batches": "maintenance:batches",
    "export": "export:export",
    "verify": "verify:verify",
    "backup": "maintenance:backup",
    "restore": "maintenance:restore",
    "move": "maintenance:move",
    "erase": "retention:erase",
    "sweep": "retention:sweep",
    "retention": "retention:retention",
    "recover-admin": "keys:recover_admin",
}
_GROUPS = {
    "keys": "keys:commands",
    "members": "members:member_commands",
    "workspaces": "members:workspace_commands",
    "budgets": "budgets:commands",
    "legal-holds": "legal_holds:commands",
    "prices": "prices:commands",
    "providers": "providers:commands",
    "import": "imports:commands",
    "runs": "runs:commands",
    "ledger": "verify:ledger_commands",
    "nodes": "maintenance:node_commands",
}


def application(*selected: str) -> typer.Typer:
    # Typer's tracebacks would print local variables, and so keys.
    app = typer.Typer(callback=_options, no_args_is_help=True, pretty_exceptions_enable=False)
    # Building every command takes a tenth of a second. Only the help and a mistyped name need them all.
    names = [*_COMMANDS, *_GROUPS]
    for name in [name for name in selected if name in names] or names:
        if name in _COMMANDS:
            app.command(name)(resolve_name(f"{__name__}.{_COMMANDS[name]}"))
        else:
            app.add_typer(resolve_name(f"{__name__}.{_GROUPS[name]}")(), name=name)
    _refuse_repeats(app)
    return app


class _Command(TyperCommand):
    """A command that refuses an option that is given twice. Typer would keep only the last value."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if not ctx.resilient_parsing:  # as it is during shell completion
            for option, count in Counter(self.make_parser(ctx).parse_args(list(args))[2]).items():
                if count > 1 and not (option.multiple or getattr(option, "is_flag", False)):
                    ctx.fail(f"{option.opts[0]} is given more than once.")
        return super().parse_args(ctx, args)


def _refuse_repeats(group: typer.Typer) -> None:
    for command in group.registered_commands:
        command.cls = _Command
    for each in group.registered_groups:
        if each.typer_instance:
            _refuse_repeats(each.typer_instance)


def main() -> None:
    try:
        application(*sys.argv[1:2])(prog_name="counterfoil")
    except CounterfoilError as error:
        sys.exit(f"counterfoil: {printable(str(error))}")
