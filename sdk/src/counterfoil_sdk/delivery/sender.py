"""Empties the spool in the background, oldest first, and tells those who wait how it went."""

import atexit
import os
import random
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from counterfoil_sdk.delivery.batches import BATCH_SIZE, deliver
from counterfoil_sdk.delivery.spool import Spool
from counterfoil_sdk.delivery.worker import Worker, backend_maker
from counterfoil_sdk.errors import BackendError, CounterfoilError, NoReceipt, SpoolError, Warnings
from counterfoil_sdk.files import flush_to_disk
from counterfoil_sdk.settings import Settings

if TYPE_CHECKING:
    from counterfoil_sdk.delivery.backend import Backend

FIRST_DELAY, LONGEST_DELAY = 0.25, 256.0
GATHER_SECONDS = 0.05  # for a batch to fill, and between looks while another process sends
IDLE_SECONDS = 1.0
EXPIRY_SECONDS = 60.0
KEY_REFUSED = (401, 402, 403)


@dataclass
class Waiter:
    """Wants one row's receipt, or with `everything` just to know that no row up to it still waits."""

    row_id: int
    deadline: float
    everything: bool = False
    outcome: Future[Any] = field(default_factory=Future)


class Sender:
    def __init__(self, settings: Settings, spool: Spool, warn: Warnings) -> None:
        self._settings, self._spool, self._warn = settings, spool, warn
        self._new_backend = backend_maker(settings)
        self._worker = Worker[Waiter]("counterfoil-sender", self._run)
        self._unsynced = self._idle = self._exit_hook = False
        self.last_fault: CounterfoilError | None = None

    def start(self) -> None:
        self._worker.start()
        if not self._exit_hook:
            self._exit_hook = True
            atexit.register(self._at_exit)

    def notice_record(self) -> None:
        self._unsynced = True
        self.start()
        if self._idle:
            self._idle = False
            self._worker.tell(None)

    def receipt(self, row_id: int) -> Future[dict[str, Any]]:
        return self._ask(Waiter(row_id, time.monotonic() + self._settings.receipt_timeout))

    def flush(self, seconds: float) -> bool:
        """Gives up early if a fresh attempt fails, so that a backend that is down holds nobody up."""
        try:
            newest = self._spool.newest_waiting_id()
            return not newest or bool(self._ask(Waiter(newest, time.monotonic() + seconds, True)).result(seconds))
        except (SpoolError, TimeoutError):
            return False

    def stop(self, wait: float = 0) -> None:
        """The thread ends after one more look at the spool."""
        self._worker.stop()
        if wait:
            self._worker.join(wait)

    def _at_exit(self) -> None:
        if not self.flush(self._settings.exit_timeout):
            self._warn(f"undelivered records stay in {self._settings.spool_path}, and go out with the next run")

    def _ask(self, waiter: Waiter) -> Future[Any]:
        waiter.outcome.set_running_or_notify_cancel()  # so that a caller who gives up cannot cancel it under us
        self.start()
        self._worker.tell(waiter)
        return waiter.outcome

    def _run(self) -> None:
        backend = self._new_backend()
        self._name = os.urandom(8).hex()
        self._waiters: list[Waiter] = []
        self._delay = self._retry_at = self._barred_until = self._sync_at = self._expire_at = 0.0
        pause = 0.0
        while True:
            last_round = self._worker.stopping
            self._listen(pause)
            pause = self._round(backend)
            if last_round and self._worker.stopping and (pause >= IDLE_SECONDS or self._delay):
                break
        atexit.unregister(self._at_exit)
        self._exit_hook = False
        self._spool.database.close()

    def _listen(self, pause: float) -> None:
        arrived = self._worker.listen(min(pause, GATHER_SECONDS) if self._worker.stopping else pause)
        if pause >= IDLE_SECONDS and not arrived and not self._worker.stopping:
            arrived = self._worker.listen(GATHER_SECONDS)
        if arrived:
            self._waiters += arrived
            self._retry_at = self._barred_until  # someone waits, so only a Retry-After still holds us back

    def _round(self, backend: "Backend") -> float:
        """Sends at most one batch, and returns how long to pause."""
        fault = None
        try:
            self._keep_house()
            if (pause := self._retry_at - time.monotonic()) <= 0:
                pause = self._send_next(backend)
        except Exception as error:  # noqa: BLE001 - the thread must outlive any fault
            fault = error if isinstance(error, CounterfoilError) else SpoolError(f"the sender failed: {error!r}")
            pause = self._back_off(fault)
        try:
            if pause:
                backend.close()
            self._waiters = [waiter for waiter in self._waiters if not self._answer(waiter, fault)]
        except (SpoolError, ValueError) as error:
            self._warn(str(error))
        self._waiters = [waiter for waiter in self._waiters if waiter.deadline > time.monotonic()]
        return min(pause, GATHER_SECONDS if self._waiters else IDLE_SECONDS)

    def _send_next(self, backend: "Backend") -> float:
        self._idle = True  # before the look, so that a record saved during it wakes us
        if not (rows := self._spool.oldest_waiting(BATCH_SIZE)):
            self._delay = 0
            return IDLE_SECONDS
        self._idle = False
        if not self._spool.lease(self._name):
            return GATHER_SECONDS
        more = False
        try:
            deliver(rows, backend, self._spool, self._warn)
            more = len(rows) == BATCH_SIZE and bool(self._spool.oldest_waiting(1))
        finally:
            if not more:
                self._spool.release(self._name)
        self._delay, self.last_fault = 0, None
        return 0 if more else GATHER_SECONDS

    def _back_off(self, fault: CounterfoilError) -> float:
        self.last_fault = fault
        self._warn(f"records are not being delivered, and will be sent again: {fault}")
        self._delay = min(2 * self._delay or FIRST_DELAY, LONGEST_DELAY)
        asked = fault.retry_after if isinstance(fault, BackendError) else 0
        pause = max(random.uniform(self._delay / 2, self._delay), asked)
        self._barred_until, self._retry_at = time.monotonic() + asked, time.monotonic() + pause
        return pause

    def _answer(self, waiter: Waiter, fault: CounterfoilError | None) -> bool:
        """Whether the waiter now has its outcome."""
        barred = self._barred_until > waiter.deadline
        if waiter.everything:
            done = not self._spool.waits_up_to(waiter.row_id)
            if done or barred or (fault and self._barred_until <= time.monotonic()):
                waiter.outcome.set_result(done)
        elif (row := self._spool.row(waiter.row_id)) and row.state == "delivered":
            waiter.outcome.set_result(row.receipt)
        elif row and row.state == "refused":
            waiter.outcome.set_exception(NoReceipt(f"the record was refused, and is kept in the spool: {row.note}"))
        elif barred or (isinstance(fault, BackendError) and fault.status in KEY_REFUSED):
            waiter.outcome.set_exception(NoReceipt(f"the record waits in the spool: {self.last_fault}"))
        return waiter.outcome.done()

    def _keep_house(self) -> None:
        now = time.monotonic()
        if self._unsynced and now >= self._sync_at:
            # A saved record already outlives its process. This makes it outlive the machine, off the caller's time.
            self._unsynced, self._sync_at = False, now + IDLE_SECONDS
            for path in (self._settings.salt_sidecar, Path(f"{self._settings.spool_path}-wal")):
                try:
                    if path:
                        flush_to_disk(path)
                except OSError as error:
                    self._warn(f"{path} cannot be flushed to disk: {error.strerror}")
        if now >= self._expire_at and not self._waiters:
            self._expire_at = now + EXPIRY_SECONDS
            self._spool.expire_receipts()
