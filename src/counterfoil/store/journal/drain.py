"""Moves records from journal files into the database. Draining a file twice does no harm."""

import logging
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from counterfoil.core.files import atomic_write
from counterfoil.core.ids import new_ulid
from counterfoil.records.record import Record
from counterfoil.store.access.nodes import await_nodes, forget_node
from counterfoil.store.database import Database, DataError
from counterfoil.store.journal import files
from counterfoil.store.journal.files import CorruptSegment, FrameType, segments_in, try_lock
from counterfoil.store.logs.append import append

logger = logging.getLogger(__name__)

SET_ASIDE = "set-aside"
_LIVE_WRITER_SECONDS = 1
_BATCH_RECORDS = 500
_BATCH_BYTES = 8 << 20


class JournalDrainer:
    """Writes journal segments to the database. Damaged files and rejected records are set aside, never dropped."""

    def __init__(self, database: Database, root: Path) -> None:
        self._database = database
        self._root = root
        self._aside = root / SET_ASIDE

    def drain_segment(self, path: Path, ended: Sequence[Record] | None = None) -> None:
        """Write the calls that ended in a live journal's segment, and remove it. Given those, it is not read."""
        if ended is None:
            self._retire(path, self._write_from(path, FrameType.END))
            return
        for batch in _batches(ended):
            self.write(batch)
        path.unlink()

    def recover_abandoned(self) -> None:
        """Write the journals of processes that have exited. Calls that never ended are recorded as interrupted."""
        for directory in sorted(self._root.glob("[0-9]*")):
            try:
                fd = os.open(directory, os.O_RDONLY)
            except FileNotFoundError:
                continue  # another process has just finished with it
            try:
                if _is_abandoned(fd):
                    self._recover(directory)
            finally:
                os.close(fd)

    def flush_all(self) -> None:
        """Get every ended call into the database, for a command whose server may be running or may have crashed."""
        self.recover_abandoned()
        if self._database.is_shared:
            await_nodes(self._database)
        elif any(self._root.glob("[0-9]*")):
            time.sleep(_LIVE_WRITER_SECONDS)

    def retry_set_aside(self) -> None:
        """Retry the records that the database rejected. If several nodes start together, only one does it."""
        if not self._aside.exists():
            return
        fd = os.open(self._aside, os.O_RDONLY)
        try:
            for path in segments_in(self._aside) if try_lock(fd) else []:
                if self._write_from(path, FrameType.END) is None:
                    path.unlink()
        finally:
            os.close(fd)

    def release(self, directory: Path) -> None:
        """Release a node's budget allocations, once all that it spent is in the database."""
        if self._database.is_shared:
            with self._database.write() as connection:
                forget_node(connection, directory.name)

    def write(self, records: Sequence[Record]) -> None:
        try:
            with self._database.write() as connection:
                append(connection, records)
        except (DataError, OverflowError) as error:
            if len(records) == 1:
                self._set_aside(records[0], error)
            else:
                self.write(records[: len(records) // 2])
                self.write(records[len(records) // 2 :])

    def _recover(self, directory: Path) -> None:
        paths = segments_in(directory)
        # Every end goes in before any start, so a start is only written for a call that has no end.
        problems = [self._write_from(path, FrameType.END) for path in paths]
        self._write_latest_attempts(paths)
        for path in paths:
            self._write_from(path, FrameType.START)
        self.release(directory)
        for path, problem in zip(paths, problems, strict=True):
            self._retire(path, problem)
        directory.rmdir()

    def _write_latest_attempts(self, paths: list[Path]) -> None:
        """Write each call's last start frame. There is one per attempt, and only the last has the others' costs."""
        latest = {}
        for path in paths:
            with suppress(CorruptSegment):  # already reported when its end frames were read
                for record in files.read_records(path, FrameType.START):
                    if len(record.attempts) > 1:
                        latest[record.request_id] = record
        for batch in _batches(iter(latest.values())):
            self.write(batch)

    def _write_from(self, path: Path, frame_type: FrameType) -> CorruptSegment | None:
        problems: list[CorruptSegment] = []

        def readable() -> Iterator[Record]:
            try:
                yield from files.read_records(path, frame_type)
            except CorruptSegment as problem:
                problems.append(problem)

        for batch in _batches(readable()):
            self.write(batch)
        return problems[0] if problems else None

    def _retire(self, path: Path, problem: CorruptSegment | None) -> None:
        if problem is None:
            path.unlink()
            return
        self._aside.mkdir(mode=0o700, exist_ok=True)
        moved = path.rename(self._aside / f"{path.parent.name}-{path.stem}.damaged")
        message = "Part of a journal file could not be read: %s. The rest is written, and the file is kept as %s."
        logger.error(message, problem, moved)

    def _set_aside(self, record: Record, error: Exception) -> None:
        self._aside.mkdir(mode=0o700, exist_ok=True)
        path = self._aside / f"{new_ulid()}{files.SUFFIX}"
        with atomic_write(path) as file:
            file.write(files.HEADER + files.frame(FrameType.END, record))
        message = "The database refused the record of %s: %s. It is kept as %s, and offered again at each start."
        logger.error(message, record.request_id, error, path)


def _is_abandoned(directory_fd: int) -> bool:
    return try_lock(directory_fd) and os.fstat(directory_fd).st_nlink > 0


def _batches(records: Iterable[Record]) -> Iterator[list[Record]]:
    batch: list[Record] = []
    size = 0
    for record in records:
        batch.append(record)
        size += sum(blob.size for blob in record.bodies.blobs) if record.bodies else 0
        if len(batch) == _BATCH_RECORDS or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
