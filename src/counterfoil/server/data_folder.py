"""On SQLite, one server at a time has the data folder and the database file."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from counterfoil.errors import ConfigError
from counterfoil.store.locks import try_lock

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 2  # for a server that is about to get its signal
_PAUSE_SECONDS = 0.05
_SERVING, _STOPPING = 0, 1  # sizes of the lock file, which can be set on a full disk too


@contextmanager
def claimed(folder: Path, sqlite_file: Path | None) -> Iterator[Callable[[], None]]:
    """Waits for a server that is stopping, whose last calls have to count against the budgets.

    Gives the function by which this one says that it is stopping.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if sqlite_file is None:
        yield lambda: None
        return
    with ExitStack() as stack:
        stack.callback(os.close, folder_fd := os.open(folder, os.O_RDONLY))
        stack.callback(os.close, lock_fd := _open_lock(sqlite_file))
        _take(lock_fd, sqlite_file, is_stopping=lambda: os.fstat(lock_fd).st_size == _STOPPING)
        os.ftruncate(lock_fd, _SERVING)
        _take(folder_fd, folder, is_stopping=lambda: False)
        yield partial(os.ftruncate, lock_fd, _STOPPING)


def _open_lock(sqlite_file: Path) -> int:
    """A file of its own: closing a descriptor of the database would drop SQLite's locks."""
    try:
        return os.open(f"{sqlite_file.resolve()}.lock", os.O_RDWR | os.O_CREAT, 0o600)
    except OSError as error:
        raise ConfigError(f"{sqlite_file}: cannot be written: {error.strerror}") from None


def _take(fd: int, place: Path, is_stopping: Callable[[], bool]) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    if not try_lock(fd):
        logger.warning("Another server uses %s. Waiting for it to stop.", place)
    while not try_lock(fd):
        if time.monotonic() > deadline and not is_stopping():
            raise ConfigError(
                f"{place}: another server uses it. Stop that one, or give this one a data folder and a database of its"
                " own. Several servers can share only a PostgreSQL database."
            )
        time.sleep(_PAUSE_SECONDS)
