"""Keeps the grants and the settings in memory, so that a call never waits for the database."""

import asyncio
import logging
import threading
from collections.abc import Callable

from counterfoil.access.grants import Grants
from counterfoil.config import LoggingSettings
from counterfoil.config.tuning import Tuning
from counterfoil.errors import StoreUnavailable
from counterfoil.store.database import Database, counter_value
from counterfoil.store.directory import read_directory
from counterfoil.store.member_tracing import MemberTracing, read_tracing
from counterfoil.store.settings import read_logging, read_tuning

logger = logging.getLogger(__name__)

REFRESH_SECONDS = 0.25


class Keyring:
    grants: Grants
    logging: LoggingSettings
    tuning: Tuning
    tracing: dict[int, MemberTracing]

    def __init__(self, database: Database) -> None:
        self._database = database
        self._version = -1
        self._loading = threading.Lock()
        self._watchers: list[Callable[[], object]] = []
        self.refresh()

    def watch(self, on_change: Callable[[], object]) -> None:
        """`on_change` may be called from any thread."""
        self._watchers.append(on_change)

    def refresh(self) -> None:
        """Loads the directory if any process has changed it. Blocks."""
        with self._loading, self._database.read() as connection:
            if (version := counter_value(connection, "access")) == self._version:
                return
            self.logging, self.tuning = read_logging(connection), read_tuning(connection)
            self.tracing = read_tracing(connection)
            self.grants, self._version = Grants(read_directory(connection)), version
            for on_change in self._watchers:
                on_change()

    async def keep_fresh(self) -> None:
        is_stale = False
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            try:
                await asyncio.to_thread(self.refresh)
                is_stale = False
            except StoreUnavailable as error:
                if not is_stale:
                    logger.warning("%s. Known keys keep working.", error)
                is_stale = True
