"""Reads an install, which may be running, as a stream of parts. Nothing in it is changed."""

import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from counterfoil.errors import ConfigError
from counterfoil.formats.backup import Chunk, Part, Rows
from counterfoil.store.copying import all_rows, shelved
from counterfoil.store.database import Database
from counterfoil.store.jobs.shelf import ARTIFACTS, IN_DATA_FOLDER
from counterfoil.store.journal import JOURNAL

_CHUNK_BYTES = 1 << 20


class Source:
    def __init__(self, database: Database, data_dir: Path) -> None:
        self._database = database
        self._data_dir = data_dir
        self._shelved: list[tuple[str, str]] = []

    def records(self) -> Iterator[Part]:
        # A journal file is deleted only after its commit. In this order, a call that has ended is in one or the other.
        yield from self._chunks(self._data_dir / JOURNAL)
        with self._database.snapshot() as connection:
            yield from (Rows(*lot) for lot in all_rows(connection))
            self._shelved = shelved(connection)

    def artifacts(self) -> Iterator[Part]:
        """Of the jobs and uploads that `records` gave. No sweep would ever find those of later ones."""
        for name, shelf in self._shelved:
            if shelf == IN_DATA_FOLDER:
                yield from self._chunks(self._data_dir / ARTIFACTS / name)

    @property
    def kept_elsewhere(self) -> int:
        """How many of those jobs and uploads have their files outside the data folder."""
        return sum(shelf != IN_DATA_FOLDER for _, shelf in self._shelved)

    def _chunks(self, top: Path) -> Iterator[Chunk]:
        try:
            for path in _files_at(top):
                yield from _chunks_of(path, os.fsencode(path.relative_to(self._data_dir)))
        except OSError as error:
            raise ConfigError(f"{error.filename or top}: cannot be read: {error.strerror}") from None


def _files_at(top: Path) -> Iterable[Path]:
    if top.is_file():
        return [top]
    return [Path(folder, name) for folder, _, names in os.walk(top, onerror=_unless_gone) for name in sorted(names)]


def _unless_gone(error: OSError) -> None:
    if not isinstance(error, FileNotFoundError):
        raise error


def _chunks_of(path: Path, name: bytes) -> Iterator[Chunk]:
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return  # drained or swept meanwhile
    with file:
        # As far as it reaches now: a journal may grow faster than it is read.
        size = os.fstat(file.fileno()).st_size
        for start in range(0, size or 1, _CHUNK_BYTES):
            yield Chunk(name, file.read(min(_CHUNK_BYTES, size - start)))
