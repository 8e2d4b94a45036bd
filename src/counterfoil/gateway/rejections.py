"""Lets repeated refusals share a row, so that a client in a loop cannot fill the disk."""

import time
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass

from counterfoil.gateway.ports import Sink
from counterfoil.records.record import Record, trial_name

WINDOW_SECONDS = 10
MAX_ADDRESSES = 20  # addresses that get a row of their own in one window
MISTAKES_PER_WINDOW = 100  # such as bad JSON or an unknown model, where each row may say something new
_MAX_WINDOWS = 1024


@dataclass(slots=True)
class _Window:
    ends_at: float
    written: int = 1
    suppressed: int = 0
    latest: Record | None = None


class RejectionAggregator:
    """Limits the rows that refusals write.

    A key or IP address gets `own_rows` rows for each status in a time window. Its next row says how many were left out.
    """

    def __init__(self, sink: Sink, clock: Callable[[], float] = time.monotonic) -> None:
        self._sink = sink
        self._clock = clock
        self._windows: OrderedDict[tuple[int | str | None, int], _Window] = OrderedDict()
        self._addresses = 0
        self._addresses_until = 0.0

    def note(self, record: Record, own_rows: int = 1) -> None:
        now = self._clock()
        # Trials share their submitter's key id, and each needs a row to show that a cap stopped it.
        trial = trial_name(record.caller, record.labels)
        name = trial or record.caller.key_id or self._address_group(record, now), record.status_code
        window = self._windows.get(name)
        if window is not None and now < window.ends_at:
            if window.written < own_rows:
                window.written += 1
                self._write(record, 0)
            else:
                window.suppressed += 1
                window.latest = record
            return
        self._write(record, window.suppressed if window else 0)
        self._windows[name] = _Window(now + WINDOW_SECONDS)
        self._windows.move_to_end(name)
        if len(self._windows) > _MAX_WINDOWS:
            self._forget_oldest()

    def close(self) -> None:
        while self._windows:
            self._forget_oldest()

    def _address_group(self, record: Record, now: float) -> str | None:
        """Return the address to count under. A sender can have many, so past the first few they all count as one."""
        window = self._windows.get((record.client_ip, record.status_code))
        if window is not None and now < window.ends_at:
            return record.client_ip
        if now >= self._addresses_until:
            self._addresses, self._addresses_until = 0, now + WINDOW_SECONDS
        self._addresses += 1
        return record.client_ip if self._addresses <= MAX_ADDRESSES else None

    def _forget_oldest(self) -> None:
        _, window = self._windows.popitem(last=False)
        if window.latest is not None:
            self._write(window.latest, window.suppressed - 1)

    def _write(self, record: Record, suppressed: int) -> None:
        record.metadata |= {"rejected": True, "suppressed_since_last": suppressed}
        self._sink.end(record)
