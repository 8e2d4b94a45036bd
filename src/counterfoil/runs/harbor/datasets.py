"""Fetches a dataset from the operator's Harbor registry, in a process of Harbor's own Python."""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from counterfoil.config.runs import HARBORS_REGISTRY, JobSettings
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.host import PLUGIN, harbor_dir
from counterfoil.runs.harbor.job import OFFLINE
from counterfoil.runs.harbor.plugin.control import ERROR_PREFIX

_TIMEOUT_SECONDS = 1800
_CHECK_SECONDS = 0.25
_INHERITED = ("PATH", "SSL_CERT_FILE", "HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy")


def dataset_config(dataset: str, registry: str) -> dict[str, str | None]:
    """Return Harbor's config for NAME[@VERSION], or raise RunError if this server cannot have such a dataset."""
    name, _, version = dataset.partition("@")
    if not registry:
        raise _unavailable("This server has no registry. The operator can set dataset_registry under [runs]")
    if registry == HARBORS_REGISTRY:
        return {"name": name, "ref" if "/" in name else "version": version or None}
    if "/" in name:
        raise _unavailable("A name such as ORG/NAME is in Harbor's own registry, and this server uses another")
    return {
        "name": name,
        "version": version or None,
        "registry_url" if "://" in registry else "registry_path": registry,
    }


def download_dataset(
    dataset: str,
    patterns: Sequence[str],
    directory: Path,
    settings: JobSettings,
    env: Mapping[str, str],
    check: Callable[[], None],
) -> dict[str, Path]:
    """Save the tasks that match `patterns`, or all, and return their paths by name. `check` can raise to cancel."""
    config = dataset_config(dataset, settings.dataset_registry)
    with tempfile.TemporaryDirectory(dir=directory) as name:
        home = Path(name).absolute()
        shutil.copytree(PLUGIN, home / "counterfoil_plugin")
        request = {"dataset": config, "tasks": patterns, "directory": str(directory.absolute())}
        (home / "request.json").write_text(json.dumps(request))
        command = [f"{harbor_dir(env)}/bin/python", "-m", "counterfoil_plugin.download", f"{home}/request.json"]
        own_env = {"HOME": str(home), "TMPDIR": str(home), "PYTHONPATH": str(home), "PYTHONSAFEPATH": "1", **OFFLINE}
        own_env |= {"GIT_TERMINAL_PROMPT": "0"} | {name: env[name] for name in _INHERITED if name in env}
        # The relative paths in a registry file start at its directory.
        cwd = Path(config.get("registry_path") or home / "none").parent
        output = _run(command, own_env, cwd if cwd.is_dir() else home, check)
    size = sum(path.lstat().st_size for path in directory.rglob("*"))
    if size > settings.max_unpacked_mb << 20:
        raise RunError("ArchiveTooLarge", f"The dataset is over the limit of {settings.max_unpacked_mb:,} MiB.")
    if not (tasks := json.loads(output.splitlines()[-1])):
        raise RunError("TaskNotFound", "The dataset holds no task.")
    return {task: Path(path) for task, path in tasks.items()}


def _run(command: Sequence[str], env: Mapping[str, str], cwd: Path, check: Callable[[], None]) -> str:
    deadline, pipe = time.monotonic() + _TIMEOUT_SECONDS, subprocess.PIPE
    with subprocess.Popen(
        command, env=env, cwd=cwd, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True, start_new_session=True
    ) as process:
        try:
            while time.monotonic() < deadline:
                check()
                with suppress(subprocess.TimeoutExpired):
                    output, errors = process.communicate(timeout=_CHECK_SECONDS)
                    if process.returncode:
                        # The URL of a registry or a repository may hold the operator's credentials.
                        raise _unavailable(re.sub(r"\w+://\S+", "a URL", errors.rpartition(ERROR_PREFIX)[2])[-1000:])
                    return output
        finally:
            if process.returncode is None:
                os.killpg(process.pid, signal.SIGKILL)
    raise _unavailable(f"It took over {_TIMEOUT_SECONDS // 60} minutes")


def _unavailable(reason: str) -> RunError:
    return RunError("DatasetUnavailable", f"The dataset could not be fetched. {reason.strip().rstrip('.')}.")
