"""Fetches a member's archive. Its URL may be signed, so no error quotes it.

Turns an order into task folders on this worker.
"""

import asyncio
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path

import aiohttp
from yarl import URL

from counterfoil.config.runs import JobSettings
from counterfoil.runs.archives import unpack
from counterfoil.runs.context import WorkerContext
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.tasks import task_from_instruction
from counterfoil.runs.lease import JobLease
from counterfoil.runs.spec import JobSpec
from counterfoil.store.jobs.artifacts import ArtifactStore, find_archive
from counterfoil.upstream.ssrf import PrivateAddress, guarded_session

_TIMEOUT = aiohttp.ClientTimeout(total=900, sock_connect=15, sock_read=60)
_CHECK_SECONDS = 0.25


def download(url: str, target: Path, settings: JobSettings, check: Callable[[], None]) -> None:
    """`check` raises to call it off."""

    async def while_wanted() -> None:
        saving = asyncio.create_task(_save(url, target, settings))
        while not saving.done():
            check()
            await asyncio.wait([saving], timeout=_CHECK_SECONDS)
        saving.result()

    try:
        asyncio.run(while_wanted())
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
    async with session, session.get(URL(url, encoded=True), headers={"accept-encoding": "identity"}) as reply:
        if reply.status != 200:
            raise _unavailable(f"{reply.url.host} answered with status {reply.status}")
        with target.open("wb") as file:
            async for piece in reply.content.iter_any():
                if max(file.tell() + len(piece), reply.content_length or 0) > settings.max_archive_mb << 20:
                    raise RunError(
                        "ArchiveTooLarge", f"The archive is over the limit of {settings.max_archive_mb} MiB."
                    )
                file.write(piece)


def _unavailable(reason: str) -> RunError:
    return RunError("ArchiveUnavailable", f"The archive could not be fetched: {reason}.")


_INSTRUCTION = "instruction"  # the name of an agent run's one task


def materialize(worker: WorkerContext, claim: JobLease, order: JobSpec, folder: Path) -> dict[str, Path]:
    """The tasks to run, by name."""
    folder.mkdir(mode=0o700, parents=True)
    worker.harbor.check_installed()
    if order.instruction is not None:
        task_from_instruction(order.instruction, folder / _INSTRUCTION)
        return {_INSTRUCTION: folder / _INSTRUCTION}
    slug, archive = claim.job.task_slug or "task", folder / ".archive"
    _fetch(worker, claim, order.archive_url or "", archive)
    top = folder / file_name(slug)
    unpack(archive, top, worker.settings.max_unpacked_mb, claim.check)
    archive.unlink()
    held = _name_tasks(sorted(_task_dirs(top)), slug)
    tasks = _select_tasks({worker.privacy.current.label(name) or "": task for name, task in held.items()}, slug, order)
    for name, task in tasks.items():
        claim.check()
        try:
            worker.harbor.check_task(task, order.accept_host_tools)
        except RunError as error:
            raise RunError(error.error_type, f"Task `{name}`: {error}") from None
    return tasks


def file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text)[:48].strip("-") or "unnamed"


def _fetch(worker: WorkerContext, claim: JobLease, url: str, target: Path) -> None:
    if (archive_id := claim.job.archive_id) is None:
        return download(url, target, worker.settings, claim.check)
    if (archive := claim.write(lambda connection: find_archive(connection, archive_id))) is None:
        raise RunError("ArchiveUnavailable", "The uploaded archive was erased or has expired. Upload it again.")
    with target.open("wb") as file:
        return file.writelines(ArtifactStore(archive.shelf, worker.context.data_dir).chunks(archive.id))


def _task_dirs(top: Path) -> Iterator[Path]:
    for folder, subfolders, files in os.walk(top):
        if "task.toml" in files:
            subfolders.clear()
            yield Path(folder)


def _name_tasks(folders: list[Path], slug: str) -> dict[str, Path]:
    """The names are the same with and without a top folder."""
    if not folders:
        raise RunError("TaskNotFound", "The archive holds no task: no folder in it has a task.toml.")
    if len(folders) == 1:
        return {slug: folders[0]}
    common = os.path.commonpath(folders)
    return {str(folder.relative_to(common)): folder for folder in folders}


def _select_tasks(tasks: dict[str, Path], slug: str, order: JobSpec) -> dict[str, Path]:
    wanted = [task for task, _, _ in order.only] or order.tasks or ([slug] if slug in tasks else list(tasks))
    for name in wanted:
        if name not in tasks:
            held = ", ".join(list(tasks)[:10]) + ", ..." * (len(tasks) > 10)
            raise RunError("TaskNotFound", f"The archive has no task `{name}`. It holds: {held}.")
    return {name: tasks[name] for name in wanted}
