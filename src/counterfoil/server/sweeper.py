"""The thread that enforces retention: at the start, once a day, and when its settings change."""

import logging
import threading

import msgspec

from counterfoil.config import LoggingSettings
from counterfoil.errors import StoreUnavailable, stack_trace
from counterfoil.services.desk import Desk
from counterfoil.services.retention import RetentionService
from counterfoil.store.jobs.shelf import ShelfUnavailable

logger = logging.getLogger(__name__)

_DAY_SECONDS = 86_400
_RETRY_SECONDS = 300
_LAST_STEP_SECONDS = 2


class _Stopping(Exception):
    """Ends a sweep between two of its steps."""


class Sweeper:
    def __init__(self, desk: Desk, settings: LoggingSettings) -> None:
        self._retention = RetentionService(desk, self._pause)
        self._periods = _periods(settings)
        self._due = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_sweeping, name="sweep", daemon=True)
        self.start = self._thread.start

    def follow(self, settings: LoggingSettings) -> None:
        if (periods := _periods(settings)) != self._periods:
            self._periods = periods
            self._due.set()

    def stop(self) -> None:
        self._stopping.set()
        self._due.set()
        self._thread.join(_LAST_STEP_SECONDS)

    def _keep_sweeping(self) -> None:
        while not self._stopping.is_set():
            self._due.clear()
            rest = _RETRY_SECONDS
            try:
                self._retention.enforce()
                rest = _DAY_SECONDS
            except _Stopping:
                return
            except (StoreUnavailable, ShelfUnavailable) as error:
                logger.warning("%s. The sweep is tried again in %d s.", error, rest)
            except Exception as bug:  # noqa: BLE001 - if this thread ended, nothing would expire any more
                logger.error("The sweep failed, and is tried again in %d s:\n%s", rest, stack_trace(bug))
            self._due.wait(rest)

    def _pause(self, seconds: float) -> None:
        if self._stopping.wait(seconds):
            raise _Stopping


def _periods(settings: LoggingSettings) -> list[object]:
    return [days for name, days in msgspec.structs.asdict(settings).items() if name.endswith("_retention_days")]
