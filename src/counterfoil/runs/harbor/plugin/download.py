"""Downloads a registry's dataset with Harbor, and prints the directory of each task by its name, as JSON."""

import asyncio
import json
import shutil
import sys
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from harbor.models.job.config import DatasetConfig
from harbor.tasks.client import TaskClient

from .control import ERROR_PREFIX


async def download(dataset: dict[str, Any], patterns: list[str], directory: Path) -> dict[str, str]:
    ids = [task.get_task_id() for task in await DatasetConfig(**dataset).get_task_configs()]
    names = [task.get_name() for task in ids]
    if len(set(names)) < len(names):
        raise ValueError("Two of its tasks have the same name")
    chosen = set() if patterns else set(names)
    for pattern in patterns:
        if not (found := [pattern] if pattern in names else [name for name in names if fnmatch(name, pattern)]):
            raise ValueError(f"It has no task `{pattern}`. It holds: {', '.join(names[:10])}")
        chosen.update(found)
    ids = [task for task in ids if task.get_name() in chosen]
    paths = (await TaskClient().download_tasks(ids)).paths
    # A local registry's tasks are the operator's own files, and checking a task may rewrite it.
    return {
        task.get_name(): str(shutil.copytree(path, directory / str(number) / Path(task.get_name()).name, symlinks=True))
        for number, (task, path) in enumerate(zip(ids, paths, strict=True))
    }


if __name__ == "__main__":
    request = json.loads(Path(sys.argv[1]).read_text())
    try:
        print(json.dumps(asyncio.run(download(request["dataset"], request["tasks"], Path(request["directory"])))))
    except Exception as error:  # noqa: BLE001 - Harbor has no error type of its own for a registry
        sys.exit(f"{ERROR_PREFIX}{error}")
