"""The thread that tells the other nodes that this one is alive, and how far its records are written.

The thread that signs a checkpoint and sends it out of the house: at the start, on a timer, and at the end.

The thread that enforces retention: at the start, once a day, and when its settings change.

Has the config reloaded when its file changes, and on SIGHUP.
"""

import asyncio
import logging
import os
import signal
import socket
import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec

from counterfoil.access.context import ServiceContext
from counterfoil.admin.reload import ConfigReloader
from counterfoil.alerts.webhook import post
from counterfoil.config import LoggingSettings
from counterfoil.config.types import LedgerSettings
from counterfoil.core.clock import now_us
from counterfoil.core.errors import ConfigError, CounterfoilError, HttpError, StoreUnavailable, stack_trace
from counterfoil.core.files import atomic_write
from counterfoil.evidence.checkpoints import CheckpointSigner, SignedCheckpoint
from counterfoil.logs.retention import RetentionService
from counterfoil.store.access.nodes import Node, await_nodes, save_node
from counterfoil.store.database import Database
from counterfoil.store.jobs.artifacts import ArtifactStoreUnavailable
from counterfoil.store.journal.writer import JournalWriter

logger = logging.getLogger(__name__)


_BEAT_SECONDS = 0.4
_LAST_BEAT_SECONDS = 2


class Heartbeat:
    """On SQLite there is nobody to tell."""

    def __init__(self, database: Database, writer: JournalWriter, node_id: str, url: str, local_url: str) -> None:
        self._database = database
        self._writer = writer
        self._node = Node(node_id, socket.gethostname(), os.getpid(), url, local_url, seen_us=0, catch_ups=0)
        self._told_at = 0.0
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_beating, name="presence", daemon=True)

    def start(self) -> None:
        if self._database.is_shared:
            self._beat()
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.is_alive():
            self._thread.join(_LAST_BEAT_SECONDS)

    def await_records(self) -> None:
        """Returns once every call that has ended, on any living node, is in the database."""
        if self._database.is_shared:
            await_nodes(self._database, but=self._node.id)
        self._writer.flush()

    def _keep_beating(self) -> None:
        while not self._stopping.wait(_BEAT_SECONDS):
            try:
                self._beat()
            except StoreUnavailable as error:
                logger.debug("%s. To the others, this node falls silent.", error)

    def _beat(self) -> None:
        has_caught_up = self._writer.written_until > self._told_at
        node = self._node._replace(seen_us=now_us(), catch_ups=self._node.catch_ups + has_caught_up)
        with self._database.write() as connection:
            save_node(connection, node)
        self._node = node
        if has_caught_up:
            self._told_at = time.monotonic()


_LAST_ROUND_SECONDS = 2


class CheckpointPublisher:
    """Each place gets a checkpoint when the ledger has grown. One that fails is tried again in the next round."""

    def __init__(self, checkpoints: CheckpointSigner, settings: LedgerSettings, env: Mapping[str, str]) -> None:
        self._checkpoints = checkpoints
        self._seconds = settings.publish_seconds
        self._places: dict[str, Callable[[SignedCheckpoint], None]] = {"the database": checkpoints.save}
        if folder := settings.publish_folder:
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise ConfigError(f"ledger.publish_folder: {folder} cannot be made: {error.strerror}") from None
            self._places["its folder"] = partial(_save, folder)
        if settings.publish_url:
            self._places["its webhook"] = partial(_send, settings.publish_url, env)
        self._published: dict[str, SignedCheckpoint] = {}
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
            self._publish(self._checkpoints.checkpoint())
        except CounterfoilError as error:
            logger.error("No checkpoint was signed. %s", error)
        except Exception as bug:  # noqa: BLE001 - if this thread ended, nothing would be published any more
            logger.error("Publishing a checkpoint failed:\n%s", stack_trace(bug))

    def _publish(self, signed: SignedCheckpoint) -> None:
        for place, publish in self._places.items():
            try:
                if self._published.get(place) != signed:
                    publish(signed)
                    self._published[place] = signed
            except (CounterfoilError, OSError) as error:
                logger.warning("The checkpoint did not reach %s: %s", place, error)


def _save(folder: Path, signed: SignedCheckpoint) -> None:
    """A file that is there already may be the proof of a rollback, and is never replaced."""
    path, note = folder / f"checkpoint-{signed.size:012}.txt", signed.note.encode()
    if not path.exists():
        with atomic_write(path, mode=0o644) as file:
            file.write(note)
    elif path.read_bytes() != note:
        raise CounterfoilError(f"{path} holds another one of the same size.")


def _send(url: str, env: Mapping[str, str], signed: SignedCheckpoint) -> None:
    if failure := asyncio.run(post(url, env, signed.note.encode(), "text/plain; charset=utf-8")):
        raise CounterfoilError(failure)


_DAY_SECONDS = 86_400
_RETRY_SECONDS = 300
_LAST_STEP_SECONDS = 2


class _Stopping(Exception):
    """Ends a sweep between two of its steps."""


class RetentionWorker:
    def __init__(self, context: ServiceContext, settings: LoggingSettings) -> None:
        self._retention = RetentionService(context, self._pause)
        self._periods = _periods(settings)
        self._due = threading.Event()
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_sweeping, name="sweep", daemon=True)
        self.start = self._thread.start

    def follow(self, settings: LoggingSettings) -> None:
        if (periods := _periods(settings)) != self._periods:
            self._periods = periods
            self._due.set()

    def stop(self) -> None:
        self._stopping.set()
        self._due.set()
        self._thread.join(_LAST_STEP_SECONDS)

    def _keep_sweeping(self) -> None:
        while not self._stopping.is_set():
            self._due.clear()
            rest = _RETRY_SECONDS
            try:
                self._retention.enforce()
                rest = _DAY_SECONDS
            except _Stopping:
                return
            except (StoreUnavailable, ArtifactStoreUnavailable) as error:
                logger.warning("%s. The sweep is tried again in %d s.", error, rest)
            except Exception as bug:  # noqa: BLE001 - if this thread ended, nothing would expire any more
                logger.error("The sweep failed, and is tried again in %d s:\n%s", rest, stack_trace(bug))
            self._due.wait(rest)

    def _pause(self, seconds: float) -> None:
        if self._stopping.wait(seconds):
            raise _Stopping


def _periods(settings: LoggingSettings) -> list[object]:
    return [days for name, days in msgspec.structs.asdict(settings).items() if name.endswith("_retention_days")]


_POLL_SECONDS = 0.25

_Stamp = tuple[int, ...]


class ConfigWatch:
    """Make it on the event loop."""

    def __init__(self, reloads: ConfigReloader, context: ServiceContext) -> None:
        self._reloads = reloads
        self._context = context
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
            await self._reloads.reload(self._context, only_if_changed=only_if_changed)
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
