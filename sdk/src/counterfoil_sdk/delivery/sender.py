"""Delivers the spool's records to the backend in the background, oldest first."""

import atexit
import os
import random
import re
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from counterfoil_sdk.delivery.spool import Row, Spool
from counterfoil_sdk.delivery.worker import Worker, backend_factory
from counterfoil_sdk.errors import BackendError, CounterfoilError, NoReceipt, SpoolError, Warnings
from counterfoil_sdk.files import flush_to_disk
from counterfoil_sdk.settings import INGEST_PATH, Settings

if TYPE_CHECKING:
    from counterfoil_sdk.connections import Backend

FIRST_DELAY, MAX_DELAY = 0.25, 256.0
GATHER_SECONDS = 0.05  # the wait for a batch to fill, or for another process to finish sending
IDLE_SECONDS = 1.0
EXPIRY_SECONDS = 60.0
KEY_REFUSED = (401, 402, 403)
BATCH_SIZE = 10
REFUSALS = (400, 409, 413, 422)
UNCONFIRMED_PAUSE = 60
# The fields to drop, in turn, for an old backend that does not say which field it lacks.
NEWER_FIELDS = ({"system_id"}, {"policy_tag_raw"}, {"ruleset_version", "ruleset_hash"})


@dataclass
class Waiter:
    """A caller that waits for one row's receipt or, with `is_flush`, for every row up to it to be sent."""

    row_id: int
    deadline: float
    is_flush: bool = False
    outcome: Future[Any] = field(default_factory=Future)


class Sender:
    """A background thread that sends batches, backs off after failures, and notifies waiting callers."""

    def __init__(self, settings: Settings, spool: Spool, warn: Warnings) -> None:
        self._settings, self._spool, self._warn = settings, spool, warn
        self._new_backend = backend_factory(settings)
        self._worker = Worker[Waiter]("counterfoil-sender", self._run)
        self._unsynced = self._idle = self._exit_hook = False
        self.last_error: CounterfoilError | None = None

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
            self._worker.send(None)

    def receipt(self, row_id: int) -> Future[dict[str, Any]]:
        return self._add_waiter(Waiter(row_id, time.monotonic() + self._settings.receipt_timeout))

    def flush(self, seconds: float) -> bool:
        """Wait for the waiting records to be sent. Give up after one failed attempt, so an outage blocks nobody."""
        try:
            newest = self._spool.newest_waiting_id()
            waiter = Waiter(newest, time.monotonic() + seconds, is_flush=True)
            return not newest or bool(self._add_waiter(waiter).result(seconds))
        except (SpoolError, TimeoutError):
            return False

    def stop(self, wait: float = 0) -> None:
        """Stop the thread after one more check of the spool, waiting up to `wait` seconds for it."""
        self._worker.stop()
        if wait:
            self._worker.join(wait)

    def _at_exit(self) -> None:
        if not self.flush(self._settings.exit_timeout):
            self._warn(f"undelivered records stay in {self._settings.spool_path}, and are sent on the next run")

    def _add_waiter(self, waiter: Waiter) -> Future[Any]:
        waiter.outcome.set_running_or_notify_cancel()  # so that a caller who gives up cannot cancel the future
        self.start()
        self._worker.send(waiter)
        return waiter.outcome

    def _run(self) -> None:
        backend = self._new_backend()
        self._name = os.urandom(8).hex()
        self._waiters: list[Waiter] = []
        self._delay = self._retry_at = self._blocked_until = self._sync_at = self._expire_at = 0.0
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
        arrived = self._worker.receive(min(pause, GATHER_SECONDS) if self._worker.stopping else pause)
        if pause >= IDLE_SECONDS and not arrived and not self._worker.stopping:
            arrived = self._worker.receive(GATHER_SECONDS)
        if arrived:
            self._waiters += arrived
            self._retry_at = self._blocked_until  # someone is waiting, so skip any backoff except a Retry-After

    def _round(self, backend: "Backend") -> float:
        """Send at most one batch, and return the seconds to pause."""
        failure = None
        try:
            self._sync_and_expire()
            if (pause := self._retry_at - time.monotonic()) <= 0:
                pause = self._send_next(backend)
        except Exception as error:  # noqa: BLE001 - the thread must outlive any fault
            failure = error if isinstance(error, CounterfoilError) else SpoolError(f"the sender failed: {error!r}")
            pause = self._back_off(failure)
        try:
            if pause:
                backend.close()
            self._waiters = [waiter for waiter in self._waiters if not self._try_resolve(waiter, failure)]
        except (SpoolError, ValueError) as error:
            self._warn(str(error))
        self._waiters = [waiter for waiter in self._waiters if waiter.deadline > time.monotonic()]
        return min(pause, GATHER_SECONDS if self._waiters else IDLE_SECONDS)

    def _send_next(self, backend: "Backend") -> float:
        self._idle = True  # set before the query, so that a record saved during it wakes this thread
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
        self._delay, self.last_error = 0, None
        return 0 if more else GATHER_SECONDS

    def _back_off(self, failure: CounterfoilError) -> float:
        self.last_error = failure
        self._warn(f"records are not being delivered, and will be sent again: {failure}")
        self._delay = min(2 * self._delay or FIRST_DELAY, MAX_DELAY)
        retry_after = failure.retry_after if isinstance(failure, BackendError) else 0
        pause = max(random.uniform(self._delay / 2, self._delay), retry_after)
        self._blocked_until, self._retry_at = time.monotonic() + retry_after, time.monotonic() + pause
        return pause

    def _try_resolve(self, waiter: Waiter, failure: CounterfoilError | None) -> bool:
        blocked = self._blocked_until > waiter.deadline
        if waiter.is_flush:
            done = not self._spool.waits_up_to(waiter.row_id)
            if done or blocked or (failure and self._blocked_until <= time.monotonic()):
                waiter.outcome.set_result(done)
        elif (row := self._spool.row(waiter.row_id)) and row.state == "delivered":
            waiter.outcome.set_result(row.receipt)
        elif row and row.state == "refused":
            waiter.outcome.set_exception(NoReceipt(f"the record was refused, and is kept in the spool: {row.note}"))
        elif blocked or (isinstance(failure, BackendError) and failure.status in KEY_REFUSED):
            waiter.outcome.set_exception(NoReceipt(f"the record waits in the spool: {self.last_error}"))
        return waiter.outcome.done()

    def _sync_and_expire(self) -> None:
        now = time.monotonic()
        if self._unsynced and now >= self._sync_at:
            # A saved record already survives a crash. This makes it survive a power cut, without slowing the caller.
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


def deliver(rows: list[Row], backend: "Backend", spool: Spool, warn: Warnings) -> None:
    """Send a batch, splitting it to isolate refused records. Raise BackendError if no record is to blame."""
    try:
        response = backend.request("POST", INGEST_PATH, [row.record for row in rows])
    except BackendError as error:
        if error.status not in REFUSALS:
            raise
        refusal = error
    else:
        _save_receipts(rows, response, spool)
        return
    unwanted = _unwanted_keys(rows, refusal) if refusal.status == 422 else []
    if any(unwanted):
        warn(f"records are sent without {', '.join(sorted(set().union(*unwanted)))}, after {refusal}")
        pairs = zip(rows, unwanted, strict=True)
        deliver([spool.strip(row, keys, str(refusal)) if keys else row for row, keys in pairs], backend, spool, warn)
    elif len(rows) > 1:
        deliver(rows[: len(rows) // 2], backend, spool, warn)
        deliver(rows[len(rows) // 2 :], backend, spool, warn)
    else:
        spool.refuse(rows[0], str(refusal))
        warn(f"a record was refused with HTTP {refusal.status} and is kept in the spool: run `counterfoil-sdk doctor`")


def _save_receipts(rows: list[Row], response: dict[str, Any], spool: Spool) -> None:
    confirmed = {}
    for receipt in response["receipts"] if isinstance(response.get("receipts"), list) else []:
        match receipt:
            case {"event_id": str(event_id), "status": "accepted" | "duplicate"}:
                confirmed[event_id] = receipt
    receipts = {row.id: confirmed[row.record["event_id"]] for row in rows if row.record["event_id"] in confirmed}
    if not receipts:
        raise BackendError("the response holds no receipt for any record")
    spool.save_receipts(receipts)
    for row in rows:
        if row.id not in receipts:
            spool.postpone(row, UNCONFIRMED_PAUSE)


def _unwanted_keys(rows: list[Row], refusal: BackendError) -> list[set[str]]:
    """Return, for each record, the metadata keys that the refusal objects to."""
    metadata = [row.record.get("event_metadata", {}) for row in rows]
    # A JSON detail may just echo the record, so a system id counts only if it is named in plain text.
    prose = "" if refusal.detail.startswith(("{", "[")) else refusal.detail
    systems = [{"system_id"} if "system_id" in each and each["system_id"] in prose else set() for each in metadata]
    if any(systems) or "unsupported fields" not in refusal.detail:
        return systems
    named = re.search(r"unsupported fields: ([\w, ]+)", refusal.detail)
    for keys in [set(re.findall(r"\w+", named[1]))] if named else NEWER_FIELDS:
        if any(found := [keys & each.keys() for each in metadata]):
            return found
    return []
