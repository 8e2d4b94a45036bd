"""`counterfoil backup`, `restore` and `move`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from counterfoil.cli.options import DatabaseUrl, DataDir, resolve_data_dir
from counterfoil.cli.terminal import printable, say
from counterfoil.cli.verify import check_stored, run_check
from counterfoil.core.clock import iso


def backup(
    file: Annotated[Path, typer.Argument(help="The file to write. An earlier backup of that name is replaced.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Write the database, the journal and the jobs' artifacts to one file. The server may be running."""
    from counterfoil.admin.backup import back_up

    directory = resolve_data_dir(data_dir)
    external = back_up(directory, database_url, file)
    _print(f"Backed up to {file} ({file.stat().st_size:,} bytes).")
    _print("It does not contain the config file or the secret. Back up both, and store the secret separately.")
    if not directory.is_dir():
        say(f"There is no {directory}, so the backup has no journal and no artifacts. Pass the server's --data-dir.")
    if external:
        say(f"Also left out: the files of {external:,} of the jobs and uploads, which are in `runs.artifacts`.")


def restore(
    file: Annotated[Path, typer.Argument(help="A file from `counterfoil backup`.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Fill a new data directory and an empty database from a backup, and verify the ledger."""
    from counterfoil.access.install_secret import FILE, VARIABLE
    from counterfoil.admin.backup import restore_backup

    directory = resolve_data_dir(data_dir)
    header = restore_backup(file, directory, database_url)
    _print(f"Restored the backup of {iso(header.created_us)}.")
    _print(f"A server needs the original installation's secret, in {VARIABLE} or {directory / FILE}.\n")
    _verify(directory, database_url)


def move(
    to: Annotated[str, typer.Option(metavar="URL", help="An empty database: postgresql://user:password@host/database")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Copy a stopped installation from SQLite to PostgreSQL, and verify the ledger there."""
    from counterfoil.admin.backup import move_database

    directory = resolve_data_dir(data_dir)
    move_database(directory, database_url, to)
    _print(f"Moved. Keep {directory} as the data directory, and from now on always set COUNTERFOIL_DATABASE_URL.")
    _print("The SQLite file is unchanged. A server that is started on it would fork the ledger.\n")
    _verify(directory, to)


def _verify(directory: Path, url: str | None) -> None:
    from counterfoil.ledger.verifier import TrustAnchors

    run_check(partial(check_stored, directory, url, TrustAnchors(None, None)))


def _print(line: str) -> None:
    print(printable(line), flush=True)
