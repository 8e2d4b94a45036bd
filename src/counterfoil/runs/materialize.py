"""The materialize phase: turns a job's instruction, archive or dataset into task directories on this worker."""

import asyncio
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import aiohttp
from yarl import URL

from counterfoil.config.runs import JobSettings
from counterfoil.runs.archives import unpack
from counterfoil.runs.context import WorkerContext
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.tasks import file_name, task_from_instruction
from counterfoil.runs.lease import JobLease
from counterfoil.runs.schemas import JobSpec
from counterfoil.store.jobs.artifacts import ArtifactStore, find_archive
from counterfoil.upstream.guarded_session import guarded_session
from counterfoil.upstream.ssrf import PrivateAddress

_TIMEOUT = aiohttp.ClientTimeout(total=900, sock_connect=15, sock_read=60)
_CHECK_SECONDS = 0.25
_INSTRUCTION = "instruction"  # the name of an agent run's one task


def materialize(worker: WorkerContext, lease: JobLease, spec: JobSpec, directory: Path) -> dict[str, Path]:
    """Create and check the job's tasks under `directory`, and return their paths by name."""
    directory.mkdir(mode=0o700, parents=True)
    worker.harbor.check_installed()
    for agent in spec.agents:
        worker.harbor.check_kwargs(agent.harbor_agent, agent.kwargs)
    if spec.instruction is not None:
        task_from_instruction(spec.instruction, directory / _INSTRUCTION)
        return {_INSTRUCTION: directory / _INSTRUCTION}
    if spec.dataset:
        patterns = list(dict.fromkeys(task for task, _, _ in spec.only)) or spec.tasks
        tasks = _masked(worker, worker.harbor.download(spec.dataset, patterns, directory, worker.settings, lease.check))
    else:
        tasks = _from_archive(worker, lease, spec, directory)
    for name, task in tasks.items():
        lease.check()
        try:
            worker.harbor.check_task(task, spec.accept_host_tools)
        except RunError as error:
            raise RunError(error.error_type, f"Task `{name}`: {error}") from None
    return tasks


def _from_archive(worker: WorkerContext, lease: JobLease, spec: JobSpec, directory: Path) -> dict[str, Path]:
    slug, archive = lease.job.task_slug or "task", directory / ".archive"
    _fetch(worker, lease, spec.archive_url or "", archive)
    root = directory / file_name(slug)
    unpack(archive, root, worker.settings.max_unpacked_mb, lease.check)
    archive.unlink()
    return _select_tasks(_masked(worker, _name_tasks(sorted(_task_dirs(root)), slug)), slug, spec)


def _masked(worker: WorkerContext, tasks: dict[str, Path]) -> dict[str, Path]:
    return {worker.privacy.current.label(name) or "": task for name, task in tasks.items()}


def _fetch(worker: WorkerContext, lease: JobLease, url: str, target: Path) -> None:
    if (archive_id := lease.job.archive_id) is None:
        return download(url, target, worker.settings, lease.check)
    if (archive := lease.write(lambda connection: find_archive(connection, archive_id))) is None:
        raise RunError("ArchiveUnavailable", "The uploaded archive was erased or has expired. Upload it again.")
    with target.open("wb") as file:
        return file.writelines(ArtifactStore(archive.shelf, worker.context.data_dir).chunks(archive.id))


def _task_dirs(root: Path) -> Iterator[Path]:
    for directory, subdirectories, files in os.walk(root):
        if "task.toml" in files:
            subdirectories.clear()
            yield Path(directory)


def _name_tasks(directories: list[Path], slug: str) -> dict[str, Path]:
    """Name each task by its path, so that an archive gives the same names with or without a top directory."""
    if not directories:
        raise RunError("TaskNotFound", "The archive holds no task: no directory in it has a task.toml.")
    if len(directories) == 1:
        return {slug: directories[0]}
    common = os.path.commonpath(directories)
    return {str(directory.relative_to(common)): directory for directory in directories}


def _select_tasks(tasks: dict[str, Path], slug: str, spec: JobSpec) -> dict[str, Path]:
    names = [task for task, _, _ in spec.only] or spec.tasks or ([slug] if slug in tasks else list(tasks))
    for name in names:
        if name not in tasks:
            found = ", ".join(list(tasks)[:10]) + ", ..." * (len(tasks) > 10)
            raise RunError("TaskNotFound", f"The archive has no task `{name}`. It holds: {found}.")
    return {name: tasks[name] for name in names}


def download(url: str, target: Path, settings: JobSettings, check: Callable[[], None]) -> None:
    """Download an archive, or raise RunError. No error quotes the URL, which may be signed. `check` can cancel it."""

    async def save_until_cancelled() -> None:
        saving = asyncio.create_task(_save(url, target, settings))
        while not saving.done():
            check()
            await asyncio.wait([saving], timeout=_CHECK_SECONDS)
        saving.result()

    try:
        asyncio.run(save_until_cancelled())
    except PrivateAddress as error:
        raise RunError("PrivateAddress", f"{error} The operator can list it in `runs.allow_archive_hosts`.") from None
    except TimeoutError:
        raise _unavailable("its server was too slow") from None
    except aiohttp.ClientConnectorError as error:
        raise _unavailable(f"there is no connection to {error.host} ({type(error).__name__})") from None
    except aiohttp.ClientError as error:
        raise _unavailable(f"the transfer failed ({type(error).__name__})") from None


async def _save(url: str, target: Path, settings: JobSettings) -> None:
    session = guarded_session(settings.allow_archive_hosts, timeout=_TIMEOUT, auto_decompress=False)
    # A signature covers the URL exactly as it was spelled.
    async with session, session.get(URL(url, encoded=True), headers={"accept-encoding": "identity"}) as response:
        if response.status != 200:
            raise _unavailable(f"{response.url.host} answered with status {response.status}")
        with target.open("wb") as file:
            async for chunk in response.content.iter_any():
                if max(file.tell() + len(chunk), response.content_length or 0) > settings.max_archive_mb << 20:
                    message = f"The archive is over the limit of {settings.max_archive_mb} MiB."
                    raise RunError("ArchiveTooLarge", message)
                file.write(chunk)


def _unavailable(reason: str) -> RunError:
    return RunError("ArchiveUnavailable", f"The archive could not be fetched: {reason}.")
