"""Background threads that survive a fork."""

import os
import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Generic, TypeVar
from weakref import WeakMethod

from counterfoil_sdk.errors import log
from counterfoil_sdk.settings import Settings

if TYPE_CHECKING:
    from counterfoil_sdk.connections import Backend

Message = TypeVar("Message")


class Worker(Generic[Message]):
    """A thread that starts on demand, in a forked child too. Its inbox is safe to use even from a finalizer."""

    def __init__(self, name: str, run: Callable[[], None]) -> None:
        self._name, self._run = name, run
        self.stopping = False
        self._thread: threading.Thread | None = None
        self._inbox: SimpleQueue[Message | None] = SimpleQueue()
        self._lock = threading.RLock()
        at_fork(after_in_child=self._reset)

    def start(self) -> None:
        if self._thread and not self.stopping:
            return
        with self._lock:
            self.stopping = False
            if self._thread is None:
                self._thread = threading.Thread(target=self._main, name=self._name, daemon=True)
                try:
                    self._thread.start()
                except RuntimeError as error:
                    self._thread = None
                    log.warning("counterfoil: the thread %s cannot start: %s", self._name, error)

    def send(self, message: Message | None) -> None:
        """Send the thread a message. None only wakes it."""
        self._inbox.put(message)

    def receive(self, seconds: float) -> list[Message]:
        """Wait up to `seconds` for a message, then return all that have arrived."""
        messages = []
        try:
            messages.append(self._inbox.get(timeout=max(seconds, 0)))
        except Empty:
            return []
        messages += [self._inbox.get() for _ in range(self._inbox.qsize())]
        return [message for message in messages if message is not None]

    def stop(self) -> None:
        self.stopping = True
        self.send(None)

    def join(self, seconds: float) -> None:
        if thread := self._thread:
            thread.join(seconds)

    def _main(self) -> None:
        while True:
            self._run()
            with self._lock:
                if self.stopping:  # otherwise it was restarted while it was stopping
                    self._thread = None
                    return

    def _reset(self) -> None:
        self._thread, self._inbox, self._lock = None, SimpleQueue(), threading.RLock()


def backend_factory(settings: Settings) -> Callable[[], "Backend"]:
    """Import the slow HTTP modules now and not in a thread, where a fork in mid-import would inherit a held lock."""
    from counterfoil_sdk.connections import Backend

    return lambda: Backend(settings.backend_url, settings.api_key or "")


def at_fork(**methods: Callable[[], None]) -> None:
    """Call `os.register_at_fork` with bound methods, without keeping their objects alive."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**{moment: _weak_callback(method) for moment, method in methods.items()})


def _weak_callback(method: Callable[[], None]) -> Callable[[], None]:
    reference = WeakMethod(method)

    def call() -> None:
        if alive := reference():
            alive()

    return call
