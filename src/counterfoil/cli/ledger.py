"""`counterfoil ledger`."""

import os
import sys

import typer

from counterfoil.cli.opening import notary_of, operator_desk
from counterfoil.cli.options import DatabaseUrl, DataDir, data_folder
from counterfoil.cli.terminal import printable


def commands() -> typer.Typer:
    ledger = typer.Typer(help="The ledger's key and checkpoints.", no_args_is_help=True)
    for command in (key, checkpoint, rotate_key):
        ledger.command()(command)
    return ledger


def key(data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Print the verifier key. It is public."""
    print(printable(str(notary_of(operator_desk(data_dir, database_url)).key)))


def checkpoint(data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Print a signed checkpoint of everything written so far."""
    desk = operator_desk(data_dir, database_url)
    desk.await_records()
    sys.stdout.buffer.write(notary_of(desk).checkpoint().note.encode())


def rotate_key(data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Sign with a new key from now on, after a secret was lost or leaked. The ledger records this."""
    from counterfoil.services.signing_key import rotate

    new_key, secret = rotate(operator_desk(data_dir, database_url), data_folder(data_dir), os.environ)
    print(printable(str(new_key)))
    advice = f"The new secret is in {secret.source}. Back it up, restart the server, and give your auditors this key."
    print(printable(advice), file=sys.stderr)
