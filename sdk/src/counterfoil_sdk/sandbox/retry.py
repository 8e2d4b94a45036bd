"""How long to go on asking a server that is away."""

import asyncio
import random
import time

from counterfoil_sdk.errors import BackendError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.1, 5.0


class RetryWindow:
    """Lasts for `seconds` from the first failure in a row."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline: float | None = None
        self._pause = _FIRST_PAUSE

    def renew(self, *, has_progressed: bool) -> None:
        """The pauses keep growing for a server that only greets and hangs up."""
        self._deadline = None
        if has_progressed:
            self._pause = _FIRST_PAUSE

    async def outwait(self, error: BackendError) -> None:
        """Returns when it is time for another try, or raises the error."""
        self._deadline = self._deadline or time.monotonic() + self._seconds
        left = self._deadline - time.monotonic()
        if left <= error.retry_after or not _may_pass(error):
            raise error
        # By chance, so that a restarted server's watchers do not all come back at once.
        await asyncio.sleep(min(max(self._pause * random.uniform(0.5, 1), error.retry_after), left))
        self._pause = min(2 * self._pause, _LONGEST_PAUSE)


def _may_pass(error: BackendError) -> bool:
    return error.status in (None, 502, 503, 504) and error.code != "harbor_not_installed"
