"""Has the config reloaded when its file changes, and on SIGHUP."""

import asyncio
import logging
import signal
from contextlib import suppress
from pathlib import Path

from counterfoil.errors import HttpError, StoreUnavailable, stack_trace
from counterfoil.services.desk import Desk
from counterfoil.services.reloads import Reloads

logger = logging.getLogger(__name__)

_POLL_SECONDS = 0.25

_Stamp = tuple[int, ...]


class ConfigWatch:
    """Make it on the event loop."""

    def __init__(self, reloads: Reloads, desk: Desk) -> None:
        self._reloads = reloads
        self._desk = desk
        self._hung_up = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGHUP, self._hung_up.set)

    async def keep_watching(self) -> None:
        """A file is read once it has stood still from one look to the next, so that a save is not read half done."""
        file = self._reloads.config.file
        if file and not file.is_file():
            file = None  # a pipe can be read only once
        seen: _Stamp | None = None
        handled: _Stamp | None = None
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._hung_up.wait(), _POLL_SECONDS if file else None)
            if self._hung_up.is_set():
                self._hung_up.clear()
                if self._reloads.config.file is None:
                    logger.warning("There is nothing to reload: this server was started without a config file.")
                await self._reload(only_if_changed=False)
            elif file:
                before, seen = seen, await asyncio.to_thread(_stamp, file)
                if before == seen != handled and await self._reload(only_if_changed=True):
                    handled = seen

    async def _reload(self, *, only_if_changed: bool) -> bool:
        """False if the same file is worth another try."""
        try:
            await self._reloads.reload(self._desk, only_if_changed=only_if_changed)
        except HttpError as logged:
            return not isinstance(logged, StoreUnavailable)
        except Exception as bug:  # noqa: BLE001 - the next save must still be seen
            logger.error("The reload failed unexpectedly:\n%s", stack_trace(bug))
        return True


def _stamp(file: Path) -> _Stamp:
    """Of whatever the path leads to now, through any links."""
    try:
        found = file.stat()
    except OSError as error:
        return (error.errno or 0,)
    return found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
