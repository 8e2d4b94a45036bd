"""Makes an install out of a stream of parts: all of it, or nothing."""

import os
import shutil
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory

from counterfoil.errors import ConfigError
from counterfoil.formats.backup import BadBackup, Chunk, Part, Rows
from counterfoil.store.copying import Filler, filling
from counterfoil.store.database import Database, Refused
from counterfoil.store.drain import Drain
from counterfoil.store.jobs.shelf import ARTIFACTS
from counterfoil.store.journal import JOURNAL

_FOLDERS = (JOURNAL, ARTIFACTS)


def fill(database: Database, data_dir: Path, schema: str, parts: Iterable[Part]) -> None:
    with TemporaryDirectory(prefix=".restoring-", dir=data_dir) as unfinished, ExitStack() as undo:
        with filling(database, schema) as filler:
            for folder in _FOLDERS:
                if any((data_dir / folder).glob("*")):
                    raise ConfigError(f"{data_dir / folder}: is not empty. Pass another --data-dir.")
            for part in parts:
                if isinstance(part, Rows):
                    _add_rows(filler, part)
                else:
                    _add_chunk(Path(unfinished), part)
            filler.finish()
            for written in list(Path(unfinished).iterdir()):
                undo.callback(shutil.rmtree, written.replace(data_dir / written.name))
        undo.pop_all()
    # The journal came along as a crash would have left it.
    Drain(database, data_dir / JOURNAL).dead_journals()


def _add_rows(filler: Filler, part: Rows) -> None:
    if not filler.fits(part.table, part.columns):
        raise BadBackup(f"has a table {part.table} that does not fit its schema")
    try:
        filler.add(part.table, part.columns, part.rows)
    except Refused as refusal:
        raise Refused(f"The new database refuses a row of {part.table}, and was left empty: {refusal}") from None


def _add_chunk(folder: Path, chunk: Chunk) -> None:
    names = PurePath(os.fsdecode(chunk.path)).parts
    if len(names) < 2 or names[0] not in _FOLDERS or ".." in names or b"\0" in chunk.path:
        raise BadBackup(f"holds a file outside {JOURNAL}/ and {ARTIFACTS}/")
    for name in names[:-1]:
        folder /= name
        folder.mkdir(mode=0o700, exist_ok=True)
    path = folder / names[-1]
    path.touch(mode=0o600)
    with path.open("ab") as file:
        file.write(chunk.data)
        file.flush()
        os.fsync(file.fileno())
