"""`counterfoil keys`."""

import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.cli.options import AsJson, DatabaseUrl, DataDir, existing_database
from counterfoil.cli.terminal import Table, print_json

if TYPE_CHECKING:
    from counterfoil.services.keys import KeyService


def commands() -> typer.Typer:
    keys = typer.Typer(help="Make, list and revoke API keys.", callback=_list_by_default, invoke_without_command=True)
    keys.command()(create)
    keys.command("list")(list_keys)
    keys.command()(revoke)
    return keys


def create(
    name: str,
    admin: Annotated[bool, typer.Option("--admin", help="Let it read every row and manage keys.")] = False,
    as_json: AsJson = False,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Make a key and print it, this once."""
    made = _service(data_dir, database_url).create(name, is_admin=admin)
    if as_json:
        return print_json(made)
    print("Keep this key now. Only its hash is stored.", file=sys.stderr)
    return print(made["key"])


def list_keys(as_json: AsJson = False, data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """List the keys."""
    keys = _service(data_dir, database_url).list()
    if as_json:
        return print_json(keys)
    rows = [(key["name"], key["key_hint"], "yes" if key["is_admin"] else "no", key["created_at"]) for key in keys]
    return Table("NAME", "KEY", "ADMIN", "CREATED").print(rows)


def revoke(name: str, data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Stop a key from working. Its rows stay."""
    _service(data_dir, database_url).revoke(name)


def _list_by_default(
    context: typer.Context, as_json: AsJson = False, data_dir: DataDir = None, database_url: DatabaseUrl = None
) -> None:
    if context.invoked_subcommand is None:
        list_keys(as_json, data_dir, database_url)


def _service(data_dir: Path | None, database_url: str | None) -> "KeyService":
    from counterfoil.access.keyring import REFRESH_SECONDS
    from counterfoil.services.keys import KeyService

    # A running server has seen the change by the time that the command ends.
    return KeyService(existing_database(data_dir, database_url), lambda: time.sleep(2 * REFRESH_SECONDS))
