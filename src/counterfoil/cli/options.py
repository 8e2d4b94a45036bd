"""Options that several commands share."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from counterfoil.store.database import Database

DataDir = Annotated[
    Path | None,
    typer.Option(
        envvar="COUNTERFOIL_DATA_DIR",
        help="The folder for the database and the journal.",
        show_default="~/.local/share/counterfoil",
    ),
]
DatabaseUrl = Annotated[
    str | None,
    typer.Option(
        envvar="COUNTERFOIL_DATABASE_URL",
        metavar="URL",
        help="postgresql://user:password@host/database",
        show_default="SQLite in the data folder",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def data_folder(given: Path | None) -> Path:
    default = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "counterfoil")
    return (given or default).expanduser().absolute()


def existing_database(data_dir: Path | None, database_url: str | None) -> "Database":
    from counterfoil.store.database import open_database

    return open_database(data_folder(data_dir), database_url, create=False)
