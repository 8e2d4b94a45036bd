"""Reads the `[runs]` and `[runs.sandbox]` tables."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import urlsplit

from msgspec import Meta, Struct
from msgspec.structs import asdict, replace

from counterfoil.config.toml import SettingError, Switch, Text, as_table, read_table
from counterfoil.core.files import resolve_path

HARBORS_REGISTRY = "harbor"

_SANDBOX = ("runs", "sandbox")
_Path = Annotated[str, Meta(pattern=r"\A[^\x00]+\Z")]
_Megabytes = Annotated[int, Meta(ge=1, le=10**7, description="a whole number of megabytes, such as 2048")]
_Seconds = Annotated[float, Meta(gt=0, le=10**7, description="a number of seconds above 0, such as 3600")]
_Engine = Annotated[Literal["auto", "docker", "bubblewrap"], Meta(description='"auto", "docker" or "bubblewrap"')]
_Count = Annotated[int, Meta(ge=1, le=10_000, description="a whole number from 1 to 10000")]
_Mebibytes = Annotated[int, Meta(ge=1, le=1 << 20, description="a whole number of MiB, 1 or more")]
_HOST = re.compile(r"(?P<host>\*|(\*\.)?[\w-]+(\.[\w-]+)*(/\d+)?)(:(?P<port>\d{1,5}))?", re.ASCII)


class CustomAgent(Struct, frozen=True):
    """An agent class of the operator's choosing. It runs in Harbor's process, outside the task's sandbox."""

    import_path: Annotated[
        str, Meta(pattern=r"\A\w+(\.\w+)*:\w+\Z", description='a module and a class, such as "my_agent:MyAgent"')
    ]
    path: Annotated[_Path | None, Meta(description="the directory that holds the module, in quotes")] = None
    calls_from: Annotated[Literal["harbor", "sandbox"], Meta(description='"harbor" or "sandbox"')] = "harbor"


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
    allow_hosts: Annotated[
        tuple[str, ...], Meta(description='a list such as ["files.example", "*.example.org", "10.0.0.0/8:3128"]')
    ] = ()
    agent_kwargs: Annotated[dict[str, tuple[str, ...]], Meta(description='a table such as { codex = ["config"] }')] = {}


class SandboxSettings(_SandboxLimits, frozen=True, kw_only=True):
    """How trials are isolated and limited, and which programs and directories they may read."""

    bwrap: Path | None = None
    agents: Mapping[str, Path] = {}
    folders: tuple[Path, ...] = ()
    custom_agents: Mapping[str, CustomAgent] = {}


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
    dataset_registry: Annotated[
        Text, Meta(description='"harbor", or the path or URL of a registry.json, in quotes')
    ] = ""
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
    registry = jobs.dataset_registry
    if registry not in ("", HARBORS_REGISTRY) and "://" not in registry:
        registry = str(resolve_path(registry, directory))
    return RunSettings(
        replace(jobs, artifacts=_location(jobs.artifacts, directory), dataset_registry=registry), sandbox
    )


def read_sandbox(value: object, directory: Path) -> SandboxSettings:
    def absolute(path: str) -> Path:
        return Path(os.path.normpath(resolve_path(path, directory)))

    given, custom_agents = dict(as_table(value, _SANDBOX)), {}
    for name, each in as_table(given.pop("custom_agents", {}), (*_SANDBOX, "custom_agents")).items():
        agent = read_table(each, CustomAgent, (*_SANDBOX, "custom_agents", name))
        custom_agents[name] = replace(agent, path=agent.path and str(absolute(agent.path)))
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,63}", name):
            raise SettingError((*_SANDBOX, "custom_agents", name), 'must be a lower-case name, such as "my-agent"')
    table = read_table(given, _SandboxTable, _SANDBOX)
    _check_hosts(table)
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
    return SandboxSettings(**asdict(table) | paths, custom_agents=custom_agents)


def _check_hosts(table: _SandboxTable) -> None:
    key = (*_SANDBOX, "allow_hosts")
    if table.allow_hosts and table.docker_network:
        raise SettingError(key, "limits nothing while docker_network is true. Remove one of the two")
    for number, entry in enumerate(table.allow_hosts, 1):
        if not _is_host(entry):
            problem = "must be a name, a name after *., or an IPv4 address or network, with or without a :PORT"
            raise SettingError(key, f"entry {number} {problem}. Leave out https:// and any path")


def _is_host(entry: str) -> bool:
    if not (found := _HOST.fullmatch(entry)) or not 0 < int(found["port"] or 80) <= 65535:
        return False
    try:
        IPv4Network(found["host"])
    except ValueError:
        return not re.search(r"/|(^|\.)\d+$", found["host"])  # no name ends in a number
    return True


def _location(given: str, directory: Path) -> str:
    if "://" not in given:
        return given and str(resolve_path(given, directory))
    if "?" in given or urlsplit(given.replace("[", "").replace("]", "")).password:
        problem = "is stored with each job, so it must hold no password or query. Use the store's own variables"
        raise SettingError(("runs", "artifacts"), problem)
    return given
