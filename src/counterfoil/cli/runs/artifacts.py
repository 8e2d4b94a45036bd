"""Downloads a job's files into a directory, which is created completely or not at all."""

import gzip
import os
import shlex
import shutil
import tarfile
import tempfile
import zlib
from pathlib import Path, PurePosixPath

from counterfoil.cli.runs.client import JOBS, ApiClient
from counterfoil.cli.terminal import counted, printable
from counterfoil.core.errors import ConfigError, CounterfoilError


async def save_artifacts(server: ApiClient, job_id: str, directory: Path) -> None:
    try:
        target = Path(os.path.realpath(directory))
        if target == Path.cwd() or (target.exists() and (not target.is_dir() or any(target.iterdir()))):
            raise ConfigError(f"{directory} exists already, and nothing is overwritten. Name a new one with -o.")
        # On the same file system as the target, so that one rename puts everything in place.
        nearest = next(parent for parent in target.parents if parent.exists())
        with tempfile.TemporaryDirectory(prefix=".counterfoil-", dir=nearest) as scratch:
            archive, files = Path(scratch, "archive"), Path(scratch, "files")
            await server.with_retry(lambda: _fetch(server, job_id, archive))
            if not (count := _unpack(archive, job_id, files)):
                raise CounterfoilError("The job left no files: it ended before it began to run.")
            target.parent.mkdir(parents=True, exist_ok=True)
            files.rename(target)  # which fails if something has been put there meanwhile
    except OSError as error:
        raise CounterfoilError(f"{directory}: cannot be written: {error.strerror}.") from None
    check = shlex.join(["counterfoil", "verify", str(directory)])
    print(printable(f"Saved {counted(count, 'file')} in {directory}. To check them:\n  {check}"))


async def _fetch(server: ApiClient, job_id: str, archive: Path) -> None:
    async with server.request("GET", f"{JOBS}/{job_id}/artifacts.tar.gz", "application/gzip") as response:
        with archive.open("wb") as file:
            async for chunk in response.content.iter_any():
                file.write(chunk)


def _unpack(archive: Path, job_id: str, root: Path) -> int:
    """Unpack and count the files. An agent chose the names, so allow only plain files in the job's directory."""
    count = 0
    try:
        with gzip.open(archive) as inflated, tarfile.open(fileobj=inflated, mode="r:") as tar:
            for entry in tar:
                path = root.joinpath(*_parts_below(job_id, entry))
                path.parent.mkdir(parents=True, exist_ok=True)
                content = tar.extractfile(entry)
                assert content is not None
                with path.open("xb") as file:
                    shutil.copyfileobj(content, file)
                count += 1
            while inflated.read(1 << 20):  # gzip's checksum comes last
                pass
    except (tarfile.TarError, zlib.error, gzip.BadGzipFile, EOFError, ValueError):
        raise CounterfoilError("The server's archive is damaged, so nothing was saved.") from None
    return count


def _parts_below(job_id: str, entry: tarfile.TarInfo) -> tuple[str, ...]:
    parts = PurePosixPath(entry.name).parts
    if not entry.isfile() or len(parts) < 2 or parts[0] != job_id or ".." in parts:
        problem = f"{entry.name[:200]!r}, which is not a plain file of the job's"
        raise CounterfoilError(f"The server's archive contains {problem}, so nothing was saved.")
    return parts[1:]
