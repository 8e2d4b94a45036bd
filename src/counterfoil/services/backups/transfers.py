"""From an install to a file, from a file to an install, and from one install to another."""

from contextlib import closing
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory

from counterfoil import __version__
from counterfoil.clock import now_us
from counterfoil.errors import ConfigError
from counterfoil.files import written_whole
from counterfoil.formats.backup import NAME, BadBackup, Opening, read_backup, write_backup
from counterfoil.services.backups.source import Source
from counterfoil.services.backups.target import fill
from counterfoil.store import migrations
from counterfoil.store.database import is_shared, open_untouched
from counterfoil.store.openings import open_alone, open_new


def back_up(data_dir: Path, url: str | None, path: Path) -> int:
    """Tells how many jobs and uploads have their files elsewhere, and so not in the backup."""
    with closing(open_untouched(data_dir, url)) as database:
        source, opening = Source(database, data_dir), Opening(migrations.HEAD, __version__, now_us())
        try:
            if not _may_replace(path):
                raise ConfigError(f"{path}: exists and is no backup, so it is not replaced. Give a new file's name.")
            with written_whole(path) as file:
                write_backup(file, opening, chain(source.records(), source.artifacts()))
        except OSError as error:
            raise ConfigError(f"{path}: cannot be written: {error.strerror}") from None
    return source.kept_elsewhere


def restore(path: Path, data_dir: Path, url: str | None) -> Opening:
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
            open_alone(data_dir, url) as database,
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
