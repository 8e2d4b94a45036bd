"""Follows the enforcement mode that the workspace sets."""

import threading
import time
from typing import cast

from counterfoil_sdk.delivery.spool import Spool
from counterfoil_sdk.delivery.worker import Worker, at_fork, backend_factory
from counterfoil_sdk.errors import BackendError, SpoolError, Warnings, log
from counterfoil_sdk.settings import MODES, Mode, Settings

FIRST_READ_SECONDS = 1.0
RETRY_SECONDS = 15.0


class WorkspaceSetting:
    """The workspace's enforcement mode, refreshed in the background and remembered across restarts."""

    def __init__(self, settings: Settings, spool: Spool, warn: Warnings) -> None:
        self._settings, self._spool, self._warn = settings, spool, warn
        self._new_backend = backend_factory(settings)
        self._worker = Worker[None]("counterfoil-workspace", self._run)
        self._first_read = threading.Event()
        self._wait_deadline = time.monotonic() + FIRST_READ_SECONDS
        self._value: str | None = None
        try:
            self._value = spool.enforcement()
        except SpoolError as error:
            warn(str(error))
        at_fork(after_in_child=self._in_child)
        self._worker.start()

    @property
    def settled(self) -> bool:
        """Whether `mode` returns at once."""
        return self._first_read.is_set() or time.monotonic() >= self._wait_deadline

    def mode(self) -> Mode | None:
        """Return the mode, if any. In the client's first second this waits for a read, so short scripts obey it too."""
        self._worker.start()
        if not self.settled:
            self._first_read.wait(self._wait_deadline - time.monotonic())
        return cast(Mode, self._value) if self._value in MODES else None

    def stop(self) -> None:
        self._worker.stop()

    def _in_child(self) -> None:
        was_read, self._first_read = self._first_read.is_set(), threading.Event()
        self._wait_deadline = time.monotonic() + (0 if was_read else FIRST_READ_SECONDS)

    def _run(self) -> None:
        backend = self._new_backend()
        while not self._worker.stopping:
            pause = self._settings.org_policy_ttl
            try:
                self._update(backend.request("GET", "/v1/policies").get("sdk_enforcement"))
            except (BackendError, SpoolError, RuntimeError) as error:
                log.info("counterfoil: the workspace's setting was not refreshed: %s", error)
                pause = min(pause, RETRY_SECONDS)
            self._first_read.set()
            backend.close()
            self._worker.receive(pause)

    def _update(self, setting: object) -> None:
        if setting is not None and setting not in MODES:
            self._warn("the workspace asks for a mode that this SDK does not know, so its last setting stays")
        elif (value := str(setting or "")) != self._value:
            self._value = value
            self._spool.save_enforcement(value)
