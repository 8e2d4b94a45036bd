"""Keeps the grants and the settings in memory, so that a call never waits for the database."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress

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
_CATCH_UP_SECONDS = 2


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
        self._next_round = asyncio.Event()
        self._is_stale = False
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

    async def catch_up(self) -> None:
        """Waits for what another node has just changed. It asks nothing, so a flood of callers costs no query."""
        if self._database.is_shared and not self._is_stale:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._next_round.wait(), _CATCH_UP_SECONDS)

    async def keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(REFRESH_SECONDS)
            this_round, self._next_round = self._next_round, asyncio.Event()
            try:
                await asyncio.to_thread(self.refresh)
                self._is_stale = False
            except StoreUnavailable as error:
                if not self._is_stale:
                    logger.warning("%s. Known keys keep working.", error)
                self._is_stale = True
            this_round.set()
