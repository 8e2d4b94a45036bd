"""Turns an order into task folders on this worker."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from counterfoil.runs.claim import Claim
from counterfoil.runs.download import download
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.tasks import task_from_instruction
from counterfoil.runs.order import Order
from counterfoil.runs.unpack import unpack
from counterfoil.runs.workshop import Workshop
from counterfoil.store.jobs.archives import find_archive
from counterfoil.store.jobs.shelf import Shelf

_INSTRUCTION = "instruction"  # the name of an agent run's one task


def materialize(shop: Workshop, claim: Claim, order: Order, folder: Path) -> dict[str, Path]:
    """The tasks to run, by name."""
    folder.mkdir(mode=0o700, parents=True)
    shop.harbor.check_installed()
    if order.instruction is not None:
        task_from_instruction(order.instruction, folder / _INSTRUCTION)
        return {_INSTRUCTION: folder / _INSTRUCTION}
    slug, archive = claim.job.task_slug or "task", folder / ".archive"
    _fetch(shop, claim, order.archive_url or "", archive)
    top = folder / file_name(slug)
    unpack(archive, top, shop.settings.max_unpacked_mb, claim.check)
    archive.unlink()
    held = _named(sorted(_task_folders(top)), slug)
    tasks = _chosen({shop.gate.current.label(name) or "": task for name, task in held.items()}, slug, order)
    for name, task in tasks.items():
        claim.check()
        try:
            shop.harbor.check_task(task, order.accept_host_tools)
        except RunError as error:
            raise RunError(error.error_type, f"Task `{name}`: {error}") from None
    return tasks


def file_name(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", text)[:48].strip("-") or "unnamed"


def _fetch(shop: Workshop, claim: Claim, url: str, target: Path) -> None:
    if (archive_id := claim.job.archive_id) is None:
        return download(url, target, shop.settings, claim.check)
    if (archive := claim.write(lambda connection: find_archive(connection, archive_id))) is None:
        raise RunError("ArchiveUnavailable", "The uploaded archive was erased or has expired. Upload it again.")
    with target.open("wb") as file:
        return file.writelines(Shelf(archive.shelf, shop.desk.data_dir).chunks(archive.id))


def _task_folders(top: Path) -> Iterator[Path]:
    for folder, subfolders, files in os.walk(top):
        if "task.toml" in files:
            subfolders.clear()
            yield Path(folder)


def _named(folders: list[Path], slug: str) -> dict[str, Path]:
    """The names are the same with and without a top folder."""
    if not folders:
        raise RunError("TaskNotFound", "The archive holds no task: no folder in it has a task.toml.")
    if len(folders) == 1:
        return {slug: folders[0]}
    common = os.path.commonpath(folders)
    return {str(folder.relative_to(common)): folder for folder in folders}


def _chosen(tasks: dict[str, Path], slug: str, order: Order) -> dict[str, Path]:
    wanted = [task for task, _, _ in order.only] or order.tasks or ([slug] if slug in tasks else list(tasks))
    for name in wanted:
        if name not in tasks:
            held = ", ".join(list(tasks)[:10]) + ", ..." * (len(tasks) > 10)
            raise RunError("TaskNotFound", f"The archive has no task `{name}`. It holds: {held}.")
    return {name: tasks[name] for name in wanted}
