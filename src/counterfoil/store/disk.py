"""Looks after the data directory: room in reserve for deletions, and the partial files that a crash leaves."""

import logging
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from counterfoil.core.files import locked
from counterfoil.store.database import SQLITE_FILE
from counterfoil.store.journal.drain import SET_ASIDE
from counterfoil.store.journal.files import JOURNAL

logger = logging.getLogger(__name__)

RESTORING = ".restoring-"  # starts the name of a directory that a restore is filling

_RESERVE_BYTES = 8 << 20
_PLENTY_BYTES = 1 << 30  # with this much free, the reserve is only a fraction of the database's size
_FRACTION = 32
_STEP_BYTES = 32 << 10
_PARTIAL_NAME = re.compile(r"\..+\.\d+")  # as `atomic_write` names it
_OUR_CONTENT = re.compile(
    rb'counterfoil-|\{"format":"counterfoil-|timestamp,cost_usd,|\{"timestamp":"[^"]+","cost_usd"'
)


class DiskReserve:
    """A file that holds disk space back. A deletion must first write to the ledger, so a full disk would prevent it."""

    def __init__(self, data_dir: Path) -> None:
        self._data_dir = data_dir
        self._path = data_dir / "reserve"

    def is_short_of_room(self) -> bool:
        return self._free() < 2 * _RESERVE_BYTES

    def top_up(self) -> None:
        """Grow the reserve to its full size, if that leaves as much again for a deletion in progress."""
        disk = shutil.disk_usage(self._data_dir)
        size = min(_RESERVE_BYTES, disk.total // 8)
        if disk.free >= _PLENTY_BYTES:
            size = min(size, (_size(self._data_dir / SQLITE_FILE) // _FRACTION // _STEP_BYTES + 1) * _STEP_BYTES)
        if _size(self._path) < size < disk.free // 2:
            self._grow(size)

    @contextmanager
    def released(self) -> Iterator[None]:
        """Give the space up for the time of a deletion, if the disk is short of room."""
        size = _size(self._path) if self.is_short_of_room() else 0
        if size:
            self._path.unlink(missing_ok=True)
        try:
            yield
        finally:
            if size := int(min(size, self._free())):
                self._grow(size)

    def _grow(self, size: int) -> None:
        try:
            self._path.touch(mode=0o600)
            with self._path.open("ab") as file:
                file.write(os.urandom(max(size - file.tell(), 0)))  # a file system may compress zeros to nothing
        except OSError as error:
            logger.debug("%s could not be filled: %s", self._path, error.strerror)

    def _free(self) -> float:
        # With PostgreSQL, a command needs no data directory.
        return shutil.disk_usage(self._data_dir).free if self._data_dir.is_dir() else math.inf


def remove_partial_files(data_dir: Path) -> list[Path]:
    """Delete the files that a crash left half written. Return those that are in use, or may be someone else's."""
    set_aside, left = data_dir / JOURNAL / SET_ASIDE, []
    for path in (*data_dir.glob(".*"), *set_aside.glob(".*")):
        is_restore = path.name.startswith(RESTORING) and path.is_dir()
        if not (is_restore or (_PARTIAL_NAME.fullmatch(path.name) and path.is_file())):
            continue
        try:
            # Its writer locks it before the first byte, so an empty one may be new.
            if not (any(path.iterdir()) if is_restore else path.stat().st_size):
                continue
            with locked(path, wait=False):
                if is_restore:
                    shutil.rmtree(path)
                elif path.parent == set_aside or _is_ours(path):
                    path.unlink()
                else:
                    left.append(path)
        except FileNotFoundError:
            continue  # it has just been finished
        except OSError:
            left.append(path)
    return left


def _size(path: Path) -> int:
    with suppress(FileNotFoundError):
        return path.stat().st_size
    return 0


def _is_ours(path: Path) -> bool:
    """Return whether a file starts like one of ours. The data directory may also hold a user's `.env.1`."""
    with path.open("rb") as file:
        return path.name.startswith(".secret.") or bool(_OUR_CONTENT.match(file.read(100)))
