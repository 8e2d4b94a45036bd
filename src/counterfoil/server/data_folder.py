"""On SQLite, one server at a time has the data folder."""

import logging
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from counterfoil.errors import ConfigError
from counterfoil.store.locks import try_lock

logger = logging.getLogger(__name__)

_WAIT_SECONDS = 12  # longer than a server takes to stop
_PAUSE_SECONDS = 0.05


@contextmanager
def claimed(folder: Path, *, is_shared: bool) -> Iterator[None]:
    """Waits for a server that is stopping, whose last calls have to count against the budgets."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if is_shared:
        yield
        return
    fd = os.open(folder, os.O_RDONLY)
    try:
        deadline = time.monotonic() + _WAIT_SECONDS
        if not try_lock(fd):
            logger.warning("Another server uses %s. Waiting for it to stop.", folder)
        while not try_lock(fd):
            if time.monotonic() > deadline:
                raise ConfigError(
                    f"{folder}: another server uses it. Stop that one, or pass another --data-dir. "
                    "Several servers can share only a PostgreSQL database."
                )
            time.sleep(_PAUSE_SECONDS)
        yield
    finally:
        os.close(fd)
