"""Turns signals into a graceful shutdown. It is apart from `listener` so that a worker need not import uvicorn."""

import asyncio
import signal

SHORT_GRACE_SECONDS = 3
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
FORCE_SIGNAL = signal.SIGUSR1


class Shutdown:
    """The state of a shutdown. The first signal lets open calls finish, and the second cancels them."""

    def __init__(self, grace_seconds: float = SHORT_GRACE_SECONDS) -> None:
        self.grace_seconds = grace_seconds
        self.requested = asyncio.Event()
        self.is_forced = False

    def handle_signals(self, *, is_supervised: bool = False) -> None:
        """Install signal handlers. A supervised worker gets each Ctrl-C twice, so its supervisor counts them."""
        loop = asyncio.get_running_loop()
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, self.requested.set if is_supervised else self._count_signal)
        if is_supervised:
            loop.add_signal_handler(FORCE_SIGNAL, self._force)

    def _count_signal(self) -> None:
        self.is_forced = self.requested.is_set()
        self.requested.set()

    def _force(self) -> None:
        self.is_forced = True
        self.requested.set()

    async def greet_and_wait(self, greeting: str) -> None:
        self.handle_signals()
        print(greeting, flush=True)
        await self.requested.wait()
