"""The first signal lets open calls end. The second cuts them off."""

import asyncio
import signal

SHORT_GRACE_SECONDS = 3
STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
HURRY_SIGNAL = signal.SIGUSR1


class Stopping:
    def __init__(self, grace_seconds: float = SHORT_GRACE_SECONDS) -> None:
        self.grace_seconds = grace_seconds
        self.asked = asyncio.Event()
        self.is_hurried = False

    def heed_signals(self, *, is_supervised: bool = False) -> None:
        """Ctrl-C reaches a worker twice, from the terminal and from its supervisor, so there the supervisor counts."""
        loop = asyncio.get_running_loop()
        for number in STOP_SIGNALS:
            loop.add_signal_handler(number, self.asked.set if is_supervised else self._count_signal)
        if is_supervised:
            loop.add_signal_handler(HURRY_SIGNAL, self._hurry)

    def _count_signal(self) -> None:
        self.is_hurried = self.asked.is_set()
        self.asked.set()

    def _hurry(self) -> None:
        self.is_hurried = True
        self.asked.set()

    async def greet_and_wait(self, greeting: str) -> None:
        self.heed_signals()
        print(greeting, flush=True)
        await self.asked.wait()
