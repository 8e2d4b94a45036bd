"""Opens the two ends of a move or a restore. Neither is migrated."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from counterfoil.errors import ConfigError, StoreUnavailable
from counterfoil.store import migrations
from counterfoil.store.database import Database, located, sqlite_file


@contextmanager
def open_alone(data_dir: Path, url: str | None) -> Iterator[Database]:
    """SQLite, to read. Its own lock finds any process that has the file open, whatever data folder that one uses."""
    with closing(Database(located(data_dir, url, must_exist=True), read_only=True)) as database:
        try:
            with database.read() as connection:
                connection.exec_driver_sql("PRAGMA busy_timeout = 0")
                connection.exec_driver_sql("PRAGMA locking_mode = EXCLUSIVE")
                migrations.check_readable(connection)
        except StoreUnavailable as error:
            if "is locked" not in error.reason:
                raise
            raise ConfigError(f"{database.location}: is in use. Stop its server and workers first.") from None
        yield database


@contextmanager
def open_new(data_dir: Path, url: str | None) -> Iterator[Database]:
    """A file that is made here is removed again if a failure leaves it without tables."""
    path = sqlite_file(data_dir, url)
    if made := None if path is None or path.exists() else path:
        made.touch(mode=0o600, exist_ok=False)
    database = Database(located(data_dir, url, must_exist=False))
    try:
        yield database
    except BaseException:
        if made and not _is_filled(database):
            database.close()
            made.unlink()
        raise
    finally:
        database.close()


def _is_filled(database: Database) -> bool:
    with database.read() as connection:
        return migrations.is_current(connection)
