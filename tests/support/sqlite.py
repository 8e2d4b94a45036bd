"""New SQLite databases, copied from one that has the schema, which is quicker than migrating."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from counterfoil.store.database import SQLITE_FILE, open_database


@cache
def _migrated():
    with TemporaryDirectory() as folder:
        open_database(Path(folder), None, create=True).close()
        return Path(folder, SQLITE_FILE).read_bytes()


def new_database(folder, name=SQLITE_FILE):
    """Gives its URL."""
    (folder / name).write_bytes(_migrated())
    return f"sqlite:///{folder / name}"
