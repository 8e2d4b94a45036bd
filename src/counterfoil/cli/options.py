"""Options that several commands share."""

import os
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, TypeVar

import typer

from counterfoil.cli.terminal import say
from counterfoil.errors import ConfigError
from counterfoil.files import located

if TYPE_CHECKING:
    from pydantic import BaseModel

    from counterfoil.records.kept import KeptRun
    from counterfoil.services.desk import Desk
    from counterfoil.services.notary import Notary
    from counterfoil.store.database import Database

Shape = TypeVar("Shape", bound="BaseModel")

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
ConfigFile = Annotated[
    Path | None, typer.Option(help="The config file.", show_default="counterfoil.toml, if there is one")
]
Upstream = Annotated[
    str | None, typer.Option(metavar="URL", help="A server such as Ollama, vLLM or llama.cpp, for every model.")
]
Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, metavar="PORT", help="0 takes any free port.")]
LogFormat = Annotated[
    Literal["text", "json"], typer.Option(envvar="COUNTERFOIL_LOG_FORMAT", help="Of the lines on standard error.")
]
LogLevel = Annotated[
    Literal["debug", "info", "warning", "error"] | None,
    typer.Option(
        envvar="COUNTERFOIL_LOG_LEVEL",
        help="`info` adds a line for each request.",
        show_default="warnings, and the progress of runs",
    ),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def data_folder(given: Path | None) -> Path:
    default = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share", "counterfoil")
    return located(given or default)


def existing_database(data_dir: Path | None, database_url: str | None) -> "Database":
    from counterfoil.store.database import open_database

    return open_database(data_folder(data_dir), database_url, create=False)


def operator_desk(data_dir: Path | None, database_url: str | None) -> "Desk":
    from counterfoil.access.audit import Scribe
    from counterfoil.access.keyring import REFRESH_SECONDS
    from counterfoil.config import LoggingSettings
    from counterfoil.records.gate import Gate
    from counterfoil.services.desk import Desk
    from counterfoil.services.scope import OPERATOR
    from counterfoil.store.drain import Drain
    from counterfoil.store.journal import JOURNAL

    # A running server has seen a change by the time that the command ends.
    on_change = partial(time.sleep, 2 * REFRESH_SECONDS)
    database = existing_database(data_dir, database_url)
    secrets = [value for name, value in os.environ.items() if name.endswith(("_KEY", "_SECRET"))]
    scribe = Scribe(Gate.under(LoggingSettings(), secrets))
    folder = data_folder(data_dir)
    return Desk(database, OPERATOR, scribe, on_change, Drain(database, folder / JOURNAL).all_that_ended, folder)


def notary_of(desk: "Desk", data_dir: Path | None) -> "Notary":
    from counterfoil.services.notary import Notary
    from counterfoil.services.signing_key import secret_of, signer_of

    return Notary(desk.database, signer_of(desk, secret_of(desk.database, data_folder(data_dir), os.environ)))


def kept_run(path: Path) -> "KeptRun":
    from counterfoil.formats.runs import read_run

    run = read_run(path)
    for warning in run.warnings:
        say(warning)
    return run


def checked(context: typer.Context, shape: type[Shape], **fields: object) -> Shape:
    """Checks options as the API checks its fields. Each parameter of the command is named after its field."""
    from pydantic import ValidationError

    try:
        return shape.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        option = next(param.opts[0] for param in context.command.params if param.name == problem["loc"][0])
        raise ConfigError(f"{option}: {problem['msg'].removeprefix('Value error, ')}") from None
