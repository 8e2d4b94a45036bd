"""Reads the `[runs]` and `[runs.sandbox]` tables."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from counterfoil.config.toml import SettingError, Switch, Text, as_table, read_table
from counterfoil.core.files import resolve_path

_SANDBOX = ("runs", "sandbox")
_Path = Annotated[str, Meta(pattern=r"\A[^\x00]+\Z")]
_Megabytes = Annotated[int, Meta(ge=1, le=10**7, description="a whole number of megabytes, such as 2048")]
_Seconds = Annotated[float, Meta(gt=0, le=10**7, description="a number of seconds above 0, such as 3600")]
_Engine = Annotated[Literal["auto", "docker", "bubblewrap"], Meta(description='"auto", "docker" or "bubblewrap"')]
_Count = Annotated[int, Meta(ge=1, le=10_000, description="a whole number from 1 to 10000")]
_Mebibytes = Annotated[int, Meta(ge=1, le=1 << 20, description="a whole number of MiB, 1 or more")]


class _SandboxLimits(Struct, frozen=True, kw_only=True):
    """The sandbox settings that are not paths. Each limit applies to one trial."""

    agent_seconds: _Seconds = 3600
    trial_seconds: _Seconds = 7200
    memory_mb: _Megabytes = 4096
    processes: Annotated[int, Meta(ge=8, le=10**6, description="a whole number of at least 8, such as 512")] = 512
    disk_mb: _Megabytes = 2048
    output_mb: _Megabytes = 16
    artifacts_mb: _Megabytes = 512
    engine: _Engine = "auto"
    docker_network: Switch = False


class SandboxSettings(_SandboxLimits, frozen=True, kw_only=True):
    """How trials are isolated and limited, and which programs and directories they may read."""

    bwrap: Path | None = None
    agents: Mapping[str, Path] = {}
    folders: tuple[Path, ...] = ()


class _SandboxTable(_SandboxLimits, frozen=True, kw_only=True):
    bwrap: Annotated[_Path | None, Meta(description="the path of the program, in quotes")] = None
    agents: Annotated[dict[str, _Path], Meta(description='a table such as { codex = "/opt/codex/bin/codex" }')] = {}
    folders: Annotated[tuple[_Path, ...], Meta(description='a list of paths, such as ["/opt/node"]')] = ()


class JobSettings(Struct, frozen=True):
    """How many jobs and trials run at once, and where their files come from and go."""

    workspace_quota: _Count = 4
    jobs_per_worker: _Count = 4
    max_concurrent_trials: _Count = 4
    serve_runs_jobs: Switch = True
    worker_timeout_seconds: Annotated[float, Meta(ge=1, le=3600, description="1 to 3600 seconds")] = 15
    artifacts: Annotated[Text, Meta(description='a directory or a URL in quotes, such as "s3://bucket/runs"')] = ""
    allow_archive_hosts: Annotated[
        tuple[str, ...], Meta(description='a list of names, addresses or networks, such as ["127.0.0.1"]')
    ] = ()
    max_archive_mb: _Mebibytes = 256
    max_unpacked_mb: _Mebibytes = 1024


@dataclass(frozen=True)
class RunSettings:
    """The settings for agent jobs and their sandboxes."""

    jobs: JobSettings = field(default_factory=JobSettings)
    sandbox: SandboxSettings = field(default_factory=SandboxSettings)


def read_runs(value: object, directory: Path) -> RunSettings:
    """Read the `[runs]` table. Relative paths start at `directory`."""
    table = dict(as_table(value, ("runs",)))
    sandbox = read_sandbox(table.pop("sandbox", {}), directory)
    jobs = read_table(table, JobSettings, ("runs",))
    return RunSettings(replace(jobs, artifacts=_location(jobs.artifacts, directory)), sandbox)


def read_sandbox(value: object, directory: Path) -> SandboxSettings:
    def absolute(path: str) -> Path:
        return Path(os.path.normpath(resolve_path(path, directory)))

    table = read_table(value, _SandboxTable, _SANDBOX)
    for name in table.agents:
        if not re.fullmatch(r"[a-z][a-z0-9-]*", name):
            problem = 'must be Harbor\'s name for an agent, such as "claude-code"'
            raise SettingError((*_SANDBOX, "agents", name), problem)
    paths: dict[str, Any] = {
        "bwrap": absolute(table.bwrap) if table.bwrap else None,
        "agents": {name: absolute(path) for name, path in table.agents.items()},
        "folders": tuple(map(absolute, table.folders)),
    }
    if Path("/") in paths["folders"]:
        raise SettingError((*_SANDBOX, "folders"), "cannot hold the root directory. Name those that tasks need")
    return SandboxSettings(**asdict(table) | paths)


def _location(given: str, directory: Path) -> str:
    if "://" not in given:
        return given and str(resolve_path(given, directory))
    if "?" in given or urlsplit(given.replace("[", "").replace("]", "")).password:
        problem = "is stored with each job, so it must hold no password or query. Use the store's own variables"
        raise SettingError(("runs", "artifacts"), problem)
    return given
