"""The files that a job has left."""

import tarfile
import zlib
from collections.abc import Iterator

from counterfoil.errors import HttpError
from counterfoil.services.desk import Desk
from counterfoil.services.jobs.jobs import JobService
from counterfoil.store.jobs.shelf import Shelf
from counterfoil.wire.jsontext import JsonObject

_GZIP = 31  # zlib's name for that wrapping


class Artifacts:
    def __init__(self, desk: Desk, job_id: str) -> None:
        self._desk = desk
        self._job = job = JobService(desk).find(job_id)
        if job.absence:
            raise HttpError(410, f"artifacts_{job.absence}", f"The artifacts of this job are gone: {job.absence}.")
        self._shelf = Shelf(job.shelf, desk.data_dir)
        self._sizes = self._shelf.sizes(job.id)

    def listing(self) -> JsonObject:
        """While the job runs, those of the trials that have ended."""
        files = [{"path": path, "size": size} for path, size in self._sizes.items()]
        return {"job_id": self._job.id, "is_complete": self._job.finished_us is not None, "files": files}

    def one(self, path: str) -> Iterator[bytes]:
        if path not in self._sizes:
            raise HttpError(404, "artifact_not_found", "The job has no such file.")
        self._note_reader()
        return self._shelf.chunks(f"{self._job.id}/{path}")

    def as_tar_gz(self) -> Iterator[bytes]:
        if self._job.finished_us is None:
            raise HttpError(409, "job_not_ended", "The job has not ended, so its artifacts are not complete.")
        self._note_reader()
        return _compressed(self._tar(self._job.finished_us // 10**6))

    def _tar(self, modified: int) -> Iterator[bytes]:
        for path, size in self._sizes.items():
            entry = tarfile.TarInfo(f"{self._job.id}/{path}")
            entry.size, entry.mtime = size, modified
            yield entry.tobuf()
            yield from self._shelf.chunks(entry.name)
            yield bytes(-size % tarfile.BLOCKSIZE)
        yield bytes(2 * tarfile.BLOCKSIZE)

    def _note_reader(self) -> None:
        if self._desk.caller.member_id != self._job.member_id:
            self._desk.announce("job", "export", self._job.id)


def _compressed(chunks: Iterator[bytes]) -> Iterator[bytes]:
    compressor = zlib.compressobj(wbits=_GZIP)
    yield from filter(None, map(compressor.compress, chunks))
    yield compressor.flush()
