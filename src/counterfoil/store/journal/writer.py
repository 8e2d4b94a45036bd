"""The journal's background threads: one drains it into the database, and one syncs it to the disk."""

import logging
import threading
import time
from collections.abc import Callable

from counterfoil.core.errors import StoreUnavailable
from counterfoil.store.database import Database
from counterfoil.store.journal.drain import JournalDrainer
from counterfoil.store.journal.files import Journal

logger = logging.getLogger(__name__)

_DRAIN_SECONDS = 0.25
_SYNC_SECONDS = 1.0
_IDLE_SECONDS = 0.6
_FAILURES_TO_OPEN = 5
_OPEN_SECONDS = 5.0
_LAST_DRAIN_SECONDS = 5.0
_FLUSH_SECONDS = 30.0


class JournalWriter:
    """Drains and syncs a journal in the background.

    A failed drain is retried after a pause that doubles, and five failures in a row open the circuit breaker. While it
    is open, the database is tried only every few seconds. Calls continue, and their records wait in the journal.
    """

    def __init__(self, journal: Journal, database: Database) -> None:
        self._journal = journal
        self._drain = JournalDrainer(database, journal.root)
        self._database = database
        self._failures = 0
        self._can_seal = True
        self._wrote_at: float | None = 0.0  # None once the files have been shrunk since
        self.written_until = time.monotonic()  # every call that ended before this is in the database
        self._stopping = threading.Event()
        # The drainer can hang on the database, and must hold up neither a sync nor the exit.
        self._drainer = threading.Thread(target=self._drain_loop, name="drain", daemon=True)
        self._syncer = threading.Thread(target=self._sync_loop, name="sync", daemon=True)

    @property
    def breaker_is_open(self) -> bool:
        return self._failures >= _FAILURES_TO_OPEN

    def start(self) -> None:
        """Write what earlier processes left to the database, and then start the threads."""
        self._drain.retry_set_aside()
        self._drain.recover_abandoned()
        self._drainer.start()
        self._syncer.start()

    def stop(self) -> None:
        self._stopping.set()
        self._syncer.join()
        self._drainer.join(_LAST_DRAIN_SECONDS)
        if self._drainer.is_alive() or self._failures:
            logger.warning("Some records are still in %s. The next start writes them.", self._journal.directory)
            self._journal.sync()
        else:
            self._journal.close()

    def flush(self) -> None:
        """Wait until every call that has ended is in the database. Raise `StoreUnavailable` on a timeout."""
        requested_at = time.monotonic()
        while self.written_until < requested_at:
            if time.monotonic() - requested_at > _FLUSH_SECONDS:
                raise StoreUnavailable("records are still waiting in the journal")
            time.sleep(_DRAIN_SECONDS / 10)

    def _drain_loop(self) -> None:
        while not self._stopping.wait(self._pause()):
            self._try(self._drain_once)
        self._try(self._final_drain)

    def _pause(self) -> float:
        return _OPEN_SECONDS if self.breaker_is_open else _DRAIN_SECONDS * 2.0 ** max(self._failures - 1, 0)

    def _try(self, drain: Callable[[], None]) -> None:
        try:
            drain()
        except (StoreUnavailable, OSError) as error:
            self._note_failure(str(error))
        except Exception as bug:  # noqa: BLE001 - if this thread ended, so would all recording
            self._note_failure(f"The writer failed with {type(bug).__name__}")
        else:
            if self._failures:
                logger.warning("The database takes records again.")
            self._failures = 0

    def _drain_once(self) -> None:
        journal, began = self._journal, time.monotonic()
        if stranded := journal.stranded():
            self._drain.write(stranded)
            journal.rescued(stranded)
        # A backlog goes first, so that an outage makes one long segment and not thousands.
        for path in journal.sealed():
            self._drain.drain_segment(path)
        is_sealed = self._seal()
        for path in journal.sealed():
            self._drain.drain_segment(path, journal.take_ended(path))
            self._wrote_at = began
        if is_sealed and not journal.stranded():
            self.written_until = began
        if self._database.is_shared:
            self._drain.recover_abandoned()  # of nodes that shared this directory
        is_idle = self._wrote_at is not None and began - self._wrote_at > _IDLE_SECONDS
        if is_idle and self._database.shrink():
            self._wrote_at = None

    def _seal(self) -> bool:
        """Start a new segment. A full disk is not the database's fault, so it must not open the circuit breaker."""
        try:
            self._journal.seal()
            self._can_seal = True
        except OSError as error:
            if self._can_seal:
                logger.warning("The journal cannot start a file: %s. Records wait in the last one.", error.strerror)
            self._can_seal = False
        return self._can_seal

    def _final_drain(self) -> None:
        self._drain_once()
        if self._journal.is_empty():
            self._drain.release(self._journal.directory)

    def _note_failure(self, reason: str) -> None:
        self._failures += 1
        if self._failures == 1:
            logger.warning("%s. Records wait in the journal.", reason)
        elif self._failures == _FAILURES_TO_OPEN:
            logger.error("%s. The circuit breaker is open: it is now tried every %g s.", reason, _OPEN_SECONDS)

    def _sync_loop(self) -> None:
        while not self._stopping.wait(_SYNC_SECONDS):
            try:
                self._journal.sync()
            except OSError as error:
                logger.error("The journal cannot be synced to the disk: %s", error.strerror)
