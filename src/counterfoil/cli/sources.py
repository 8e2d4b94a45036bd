"""Opens what a command works on: an installation, as its operator, or a run that is stored in files."""

import os
import time
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from counterfoil.cli.options import resolve_data_dir
from counterfoil.cli.terminal import say

if TYPE_CHECKING:
    from counterfoil.access.context import ServiceContext
    from counterfoil.evidence.checkpoints import CheckpointSigner
    from counterfoil.records.captured import CapturedRun
    from counterfoil.store.database import Database


def existing_database(data_dir: Path | None, database_url: str | None) -> "Database":
    from counterfoil.store.database import open_database

    return open_database(resolve_data_dir(data_dir), database_url, create=False)


def operator_context(data_dir: Path | None, database_url: str | None) -> "ServiceContext":
    """Open an installation with the operator's full rights."""
    from counterfoil.access.audit import AuditRecordFactory
    from counterfoil.access.cache import REFRESH_SECONDS
    from counterfoil.access.context import ServiceContext
    from counterfoil.access.scope import OPERATOR
    from counterfoil.config import LoggingSettings
    from counterfoil.records.privacy import PrivacyFilter
    from counterfoil.store.journal.drain import JournalDrainer
    from counterfoil.store.journal.files import JOURNAL

    # Wait after a change, so that a running server has seen it by the time the command ends.
    on_change = partial(time.sleep, 2 * REFRESH_SECONDS)
    database = existing_database(data_dir, database_url)
    secrets = [value for name, value in os.environ.items() if name.endswith(("_KEY", "_SECRET"))]
    audit_records = AuditRecordFactory(PrivacyFilter.create(LoggingSettings(), secrets))
    directory = resolve_data_dir(data_dir)
    return ServiceContext(
        database, OPERATOR, audit_records, on_change, JournalDrainer(database, directory / JOURNAL).flush_all, directory
    )


def open_signer(context: "ServiceContext") -> "CheckpointSigner":
    from counterfoil.evidence.checkpoints import CheckpointSigner, load_secret, load_signer

    return CheckpointSigner(
        context.database, load_signer(context, load_secret(context.database, context.data_dir, os.environ))
    )


def open_run(path: Path) -> "CapturedRun":
    from counterfoil.formats.runs import read_run

    run = read_run(path)
    for warning in run.warnings:
        say(warning)
    return run
