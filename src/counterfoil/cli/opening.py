"""Opens what a command works on: an install, as its operator, or a run that is kept in files."""

import os
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from counterfoil.cli.options import data_folder
from counterfoil.cli.terminal import say

if TYPE_CHECKING:
    from counterfoil.records.kept import KeptRun
    from counterfoil.services.desk import Desk
    from counterfoil.services.notary import Notary
    from counterfoil.store.database import Database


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


def notary_of(desk: "Desk") -> "Notary":
    from counterfoil.services.notary import Notary
    from counterfoil.services.signing_key import secret_of, signer_of

    return Notary(desk.database, signer_of(desk, secret_of(desk.database, desk.data_dir, os.environ)))


def kept_run(path: Path) -> "KeptRun":
    from counterfoil.formats.runs import read_run

    run = read_run(path)
    for warning in run.warnings:
        say(warning)
    return run
