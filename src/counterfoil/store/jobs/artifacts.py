"""Stores the files of jobs: their artifacts, and the task archives that users upload."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from sqlalchemy import Connection, delete, func, insert, select, update

from counterfoil.core.clock import now_us
from counterfoil.core.errors import ConfigError, HttpError
from counterfoil.store.jobs.schema import archives

ARTIFACTS = "artifacts"  # in the data directory
IN_DATA_DIR = ""  # so that the data directory can be moved


class ArtifactStoreUnavailable(HttpError):
    """The artifact store failed. A library's message may quote a signed URL, so only an OS error's text is shown."""

    error_type = "ShelfUnavailable"

    def __init__(self, cause: Exception) -> None:
        reason = cause.strerror if isinstance(cause, OSError) and cause.strerror else type(cause).__name__
        super().__init__(503, "artifact_store_unavailable", f"The artifact store failed: {reason}.")


class ArtifactStore:
    """Files in a local directory, or at any URL that fsspec can open."""

    def __init__(self, location: str, data_dir: Path) -> None:
        from fsspec.core import url_to_fs  # most commands never get here

        self.location = location
        try:
            self._files, self._root = url_to_fs(location or str(data_dir / ARTIFACTS))
        except (ImportError, ValueError) as error:
            raise ConfigError(f"runs.artifacts: {error}") from None

    def put(self, source: Path, name: str) -> None:
        with _translate_errors():
            self._files.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
            self._files.put_file(str(source), self._path(name))

    def sizes(self, directory: str) -> dict[str, int]:
        """Return the size in bytes of every file under a directory, by relative path."""
        top = f"{self._path(directory)}/"
        with _translate_errors():
            self._files.invalidate_cache()  # another process may have written
            found = self._files.find(top, detail=True)
        return {path.removeprefix(top): found[path]["size"] for path in sorted(found)}

    def chunks(self, name: str) -> Iterator[bytes]:
        with _translate_errors():
            file: BinaryIO = self._files.open(self._path(name))
            with file:
                while chunk := file.read(1 << 20):
                    yield chunk

    def remove(self, name: str) -> None:
        with _translate_errors():
            self._files.invalidate_cache()
            if self._files.exists(self._path(name)):
                self._files.rm(self._path(name), recursive=True)

    def _path(self, name: str) -> str:
        return f"{self._root.rstrip('/')}/{name}"


@contextmanager
def _translate_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each store's library has errors of its own
        raise ArtifactStoreUnavailable(error) from error


@dataclass(frozen=True)
class Archive:
    """A task archive that a member uploaded."""

    id: str
    member_id: int
    key_id: int
    size: int
    shelf: str  # the URL of its artifact store; a stored column, so the name stays
    used_us: int


def find_archive(connection: Connection, archive_id: str) -> Archive | None:
    row = connection.execute(select(archives).where(archives.c.id == archive_id)).first()
    return Archive(*row) if row else None


def save_archive(connection: Connection, archive: Archive) -> None:
    connection.execute(delete(archives).where(archives.c.id == archive.id))
    connection.execute(insert(archives).values(vars(archive)))


def touch_archive(connection: Connection, archive_id: str) -> None:
    connection.execute(update(archives).where(archives.c.id == archive_id).values(used_us=now_us()))


def bytes_uploaded(connection: Connection, member_id: int) -> int:
    return int(connection.scalar(select(func.sum(archives.c.size)).where(archives.c.member_id == member_id)) or 0)
