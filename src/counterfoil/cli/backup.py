"""`counterfoil backup`, `restore` and `move`."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from counterfoil.cli.options import DatabaseUrl, DataDir, data_folder
from counterfoil.cli.terminal import printable, say
from counterfoil.cli.verify import check_stored, give_verdict
from counterfoil.core.clock import iso


def backup(
    file: Annotated[Path, typer.Argument(help="The file to write. An earlier backup of that name is replaced.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Write the database, the journal and the jobs' artifacts to one file. The server may be running."""
    from counterfoil.admin import backup as transfers

    folder = data_folder(data_dir)
    elsewhere = transfers.back_up(folder, database_url, file)
    _print(f"Backed up to {file} ({file.stat().st_size:,} bytes).")
    _print("The install's secret and the config file are not in it. Keep a copy of each, the secret in another place.")
    if not folder.is_dir():
        say(f"There is no {folder}, so the backup has no journal and no artifacts. Pass the server's --data-dir.")
    if elsewhere:
        say(
            f"Also left out: the files of {elsewhere:,} of the jobs and uploads, which are where `runs.artifacts` says."
        )


def restore(
    file: Annotated[Path, typer.Argument(help="What `counterfoil backup` wrote.")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Fill a new data folder and an empty database from a backup, and verify the ledger."""
    from counterfoil.access.install_secret import FILE, VARIABLE
    from counterfoil.admin import backup as transfers

    folder = data_folder(data_dir)
    opening = transfers.restore(file, folder, database_url)
    _print(f"Restored the backup of {iso(opening.created_us)}.")
    _print(f"A server needs the secret of the install that it came from, in {VARIABLE} or {folder / FILE}.\n")
    _verify(folder, database_url)


def move(
    to: Annotated[str, typer.Option(metavar="URL", help="An empty database: postgresql://user:password@host/database")],
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    """Copy a stopped install from SQLite to PostgreSQL, and verify the ledger there."""
    from counterfoil.admin import backup as transfers

    folder = data_folder(data_dir)
    transfers.move(folder, database_url, to)
    _print(f"Moved. Keep {folder} as the data folder, and set COUNTERFOIL_DATABASE_URL for every command from now on.")
    _print("The SQLite file is as it was. A server that is started on it would fork the ledger.\n")
    _verify(folder, to)


def _verify(folder: Path, url: str | None) -> None:
    from counterfoil.ledger.verifier import TrustAnchors

    give_verdict(partial(check_stored, folder, url, TrustAnchors(None, None)))


def _print(line: str) -> None:
    print(printable(line), flush=True)
