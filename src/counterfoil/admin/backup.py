"""Reads an install, which may be running, as a stream of parts. Nothing in it is changed.

Makes an install out of a stream of parts: all of it, or nothing.

From an install to a file, from a file to an install, and from one install to another.

Backing up, restoring and moving. Each is the same stream of parts, from a source into a target.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import chain
from pathlib import Path, PurePath
from tempfile import TemporaryDirectory

from counterfoil import __version__
from counterfoil.core.clock import now_us
from counterfoil.core.errors import ConfigError
from counterfoil.core.files import atomic_write
from counterfoil.formats.backup import NAME, BackupHeader, BadBackup, Chunk, Part, Rows, read_backup, write_backup
from counterfoil.store import migrations
from counterfoil.store.database import Database, DataError, is_shared, open_read_only
from counterfoil.store.jobs.artifacts import ARTIFACTS, IN_DATA_DIR
from counterfoil.store.journal.drain import JournalDrainer
from counterfoil.store.journal.files import JOURNAL
from counterfoil.store.transfer import RowImporter, all_rows, artifact_locations, importing, open_exclusive, open_new

_CHUNK_BYTES = 1 << 20


class Source:
    def __init__(self, database: Database, data_dir: Path) -> None:
        self._database = database
        self._data_dir = data_dir
        self._shelved: list[tuple[str, str]] = []

    def records(self) -> Iterator[Part]:
        # A journal file is deleted only after its commit. In this order, a call that has ended is in one or the other.
        yield from self._chunks(self._data_dir / JOURNAL)
        with self._database.snapshot() as connection:
            yield from (Rows(*lot) for lot in all_rows(connection))
            self._shelved = artifact_locations(connection)

    def artifacts(self) -> Iterator[Part]:
        """Of the jobs and uploads that `records` gave. No sweep would ever find those of later ones."""
        for name, artifact_store in self._shelved:
            if artifact_store == IN_DATA_DIR:
                yield from self._chunks(self._data_dir / ARTIFACTS / name)

    @property
    def kept_elsewhere(self) -> int:
        """How many of those jobs and uploads have their files outside the data folder."""
        return sum(artifact_store != IN_DATA_DIR for _, artifact_store in self._shelved)

    def _chunks(self, top: Path) -> Iterator[Chunk]:
        try:
            for path in _files_at(top):
                yield from _chunks_of(path, os.fsencode(path.relative_to(self._data_dir)))
        except OSError as error:
            raise ConfigError(f"{error.filename or top}: cannot be read: {error.strerror}") from None


def _files_at(top: Path) -> Iterable[Path]:
    if top.is_file():
        return [top]
    return [Path(folder, name) for folder, _, names in os.walk(top, onerror=_unless_gone) for name in sorted(names)]


def _unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _chunks_of(path: Path, name: bytes) -> Iterator[Chunk]:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return  # drained or swept meanwhile
    with file:
        # As far as it reaches now: a journal may grow faster than it is read.
        size = os.fstat(file.fileno()).st_size
        for start in range(0, size or 1, _CHUNK_BYTES):
            yield Chunk(name, file.read(min(_CHUNK_BYTES, size - start)))


_FOLDERS = (JOURNAL, ARTIFACTS)


def fill(database: Database, data_dir: Path, schema: str, parts: Iterable[Part]) -> None:
    with TemporaryDirectory(prefix=".restoring-", dir=data_dir) as unfinished, ExitStack() as undo:
        with importing(database, schema) as filler:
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
    JournalDrainer(database, data_dir / JOURNAL).recover_abandoned()


def _add_rows(filler: RowImporter, part: Rows) -> None:
    if not filler.fits(part.table, part.columns):
        raise BadBackup(f"has a table {part.table} that does not fit its schema")
    try:
        filler.add(part.table, part.columns, part.rows)
    except DataError as refusal:
        raise DataError(f"The new database refuses a row of {part.table}, and was left empty: {refusal}") from None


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


def back_up(data_dir: Path, url: str | None, path: Path) -> int:
    """Tells how many jobs and uploads have their files elsewhere, and so not in the backup."""
    with closing(open_read_only(data_dir, url)) as database:
        source, opening = Source(database, data_dir), BackupHeader(migrations.HEAD, __version__, now_us())
        try:
            if not _may_replace(path):
                raise ConfigError(f"{path}: exists and is no backup, so it is not replaced. Give a new file's name.")
            with atomic_write(path) as file:
                write_backup(file, opening, chain(source.records(), source.artifacts()))
        except OSError as error:
            raise ConfigError(f"{path}: cannot be written: {error.strerror}") from None
    return source.kept_elsewhere


def restore(path: Path, data_dir: Path, url: str | None) -> BackupHeader:
    try:
        with path.open("rb", buffering=1 << 20) as file:
            opening, parts = read_backup(file)
            if not migrations.is_known(opening.schema):
                raise BadBackup(
                    f"has schema {opening.schema}, from Counterfoil {opening.version}, and this version knows up to "
                    f"{migrations.HEAD}. Upgrade Counterfoil"
                )
            data_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
            with open_new(data_dir, url) as database:
                fill(database, data_dir, opening.schema, parts)
    except BadBackup as error:
        raise ConfigError(f"{path}: {error}. Nothing was restored.") from None
    except OSError as error:
        raise ConfigError(f"{error.filename or data_dir}: {error.strerror}") from None
    return opening


def move(data_dir: Path, url: str | None, to: str) -> None:
    """The data folder goes on serving the new database, so its secret and artifacts stay where they are."""
    if is_shared(url):
        raise ConfigError("The source must be SQLite, but --database-url or its variable names PostgreSQL.")
    if not to.startswith("postgres"):
        raise ConfigError("--to: must look like postgresql://user:password@host/database")
    try:
        with (
            open_exclusive(data_dir, url) as database,
            open_new(data_dir, to) as target,
            TemporaryDirectory(prefix="counterfoil-move-") as for_the_journal,
        ):
            fill(target, Path(for_the_journal), migrations.HEAD, Source(database, data_dir).records())
    except OSError as error:
        raise ConfigError(f"The journal cannot be copied to a temporary folder: {error.strerror}") from None


def _may_replace(path: Path) -> bool:
    if not path.is_file():
        return not path.exists()
    with path.open("rb") as file:
        return NAME.startswith(file.read(len(NAME)))
