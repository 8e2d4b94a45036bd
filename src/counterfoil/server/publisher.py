"""The thread that signs a checkpoint and sends it out of the house: at the start, on a timer, and at the end."""

import asyncio
import logging
import threading
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path

from counterfoil.access.webhook import post
from counterfoil.config.types import LedgerSettings
from counterfoil.errors import ConfigError, CounterfoilError, stack_trace
from counterfoil.files import written_whole
from counterfoil.services.notary import Notary, Signed

logger = logging.getLogger(__name__)

_LAST_ROUND_SECONDS = 2


class Publisher:
    """Each place gets a checkpoint when the ledger has grown. One that fails is tried again in the next round."""

    def __init__(self, notary: Notary, settings: LedgerSettings, env: Mapping[str, str]) -> None:
        self._notary = notary
        self._seconds = settings.publish_seconds
        self._places: dict[str, Callable[[Signed], None]] = {"the database": notary.keep}
        if folder := settings.publish_folder:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ConfigError(f"ledger.publish_folder: {folder} cannot be made: {error.strerror}") from None
            self._places["its folder"] = partial(_save, folder)
        if settings.publish_url:
            self._places["its webhook"] = partial(_send, settings.publish_url, env)
        self._published: dict[str, Signed] = {}
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_publishing, name="publish", daemon=True)
        self.start = self._thread.start

    def stop(self) -> None:
        self._stopping.set()
        self._thread.join(_LAST_ROUND_SECONDS)

    def _keep_publishing(self) -> None:
        self._try_publishing()
        while not self._stopping.wait(self._seconds):
            self._try_publishing()
        self._try_publishing()

    def _try_publishing(self) -> None:
        try:
            self._publish(self._notary.checkpoint())
        except CounterfoilError as error:
            logger.error("No checkpoint was signed. %s", error)
        except Exception as bug:  # noqa: BLE001 - if this thread ended, nothing would be published any more
            logger.error("Publishing a checkpoint failed:\n%s", stack_trace(bug))

    def _publish(self, signed: Signed) -> None:
        for place, publish in self._places.items():
            try:
                if self._published.get(place) != signed:
                    publish(signed)
                    self._published[place] = signed
            except (CounterfoilError, OSError) as error:
                logger.warning("The checkpoint did not reach %s: %s", place, error)


def _save(folder: Path, signed: Signed) -> None:
    """A file that is there already may be the proof of a rollback, and is never replaced."""
    path, note = folder / f"checkpoint-{signed.size:012}.txt", signed.note.encode()
    if not path.exists():
        with written_whole(path, mode=0o644) as file:
            file.write(note)
    elif path.read_bytes() != note:
        raise CounterfoilError(f"{path} holds another one of the same size.")


def _send(url: str, env: Mapping[str, str], signed: Signed) -> None:
    if failure := asyncio.run(post(url, env, signed.note.encode(), "text/plain; charset=utf-8")):
        raise CounterfoilError(failure)
