"""A background thread that starts when it is needed, in a forked child too."""

import threading
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Generic, TypeVar

from counterfoil_sdk.errors import log
from counterfoil_sdk.forks import at_fork
from counterfoil_sdk.settings import Settings

if TYPE_CHECKING:
    from counterfoil_sdk.delivery.backend import Backend

Message = TypeVar("Message")


class Worker(Generic[Message]):
    """Others talk to it through a SimpleQueue, which even a finalizer may use. None only wakes it."""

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

    def tell(self, message: Message | None) -> None:
        self._inbox.put(message)

    def listen(self, seconds: float) -> list[Message]:
        """Waits to be told something, then takes all that there is."""
        heard = []
        try:
            heard.append(self._inbox.get(timeout=max(seconds, 0)))
        except Empty:
            return []
        heard += [self._inbox.get() for _ in range(self._inbox.qsize())]
        return [message for message in heard if message is not None]

    def stop(self) -> None:
        self.stopping = True
        self.tell(None)

    def join(self, seconds: float) -> None:
        if thread := self._thread:
            thread.join(seconds)

    def _main(self) -> None:
        while True:
            self._run()
            with self._lock:
                if self.stopping:  # or else it was started again while it wound down
                    self._thread = None
                    return

    def _reset(self) -> None:
        self._thread, self._inbox, self._lock = None, SimpleQueue(), threading.RLock()


def backend_maker(settings: Settings) -> Callable[[], "Backend"]:
    """Imports HTTP late, as that is slow, but not in a thread: a fork in mid-import would inherit a held lock."""
    from counterfoil_sdk.delivery.backend import Backend

    return lambda: Backend(settings.backend_url, settings.api_key or "")
