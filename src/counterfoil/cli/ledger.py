"""`counterfoil ledger`."""

import os
import sys

import typer

from counterfoil.cli.options import DatabaseUrl, DataDir, resolve_data_dir
from counterfoil.cli.sources import open_signer, operator_context
from counterfoil.cli.terminal import printable


def commands() -> typer.Typer:
    ledger = typer.Typer(help="Manage the ledger's key and checkpoints.", no_args_is_help=True)
    for command in (key, checkpoint, rotate_key):
        ledger.command()(command)
    return ledger


def key(data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Print the verifier key. It is public."""
    print(printable(str(open_signer(operator_context(data_dir, database_url)).key)))


def checkpoint(data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Print a signed checkpoint of everything written so far."""
    context = operator_context(data_dir, database_url)
    context.await_records()
    sys.stdout.buffer.write(open_signer(context).checkpoint().note.encode())


def rotate_key(data_dir: DataDir = None, database_url: DatabaseUrl = None) -> None:
    """Sign with a new key from now on, after a secret was lost or leaked. The ledger records this."""
    from counterfoil.evidence.checkpoints import rotate_signing_key

    new_key, secret = rotate_signing_key(
        operator_context(data_dir, database_url), resolve_data_dir(data_dir), os.environ
    )
    print(printable(str(new_key)))
    advice = f"The new secret is in {secret.source}. Back it up, restart the server, and give your auditors this key."
    print(printable(advice), file=sys.stderr)
