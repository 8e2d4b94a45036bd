"""The table [runs.sandbox]."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from counterfoil.config.tables import Mistake, read_table
from counterfoil.config.values import Switch
from counterfoil.files import located

_TABLE = ("runs", "sandbox")
_Path = Annotated[str, Meta(pattern=r"\A[^\x00]+\Z")]
_Megabytes = Annotated[int, Meta(ge=1, le=10**7, description="a whole number of megabytes, such as 2048")]
_Seconds = Annotated[float, Meta(gt=0, le=10**7, description="a number of seconds above 0, such as 3600")]


class _Plain(Struct, frozen=True, kw_only=True):
    """The limits are those of one trial."""

    agent_seconds: _Seconds = 3600
    trial_seconds: _Seconds = 7200
    memory_mb: _Megabytes = 4096
    processes: Annotated[int, Meta(ge=8, le=10**6, description="a whole number of at least 8, such as 512")] = 512
    disk_mb: _Megabytes = 2048
    output_mb: _Megabytes = 16
    artifacts_mb: _Megabytes = 512
    engine: Annotated[Literal["auto", "docker", "bubblewrap"], Meta(description='"auto", "docker" or "bubblewrap"')] = (
        "auto"
    )
    docker_network: Switch = False


class SandboxSettings(_Plain, frozen=True, kw_only=True):
    bwrap: Path | None = None
    agents: Mapping[str, Path] = {}
    folders: tuple[Path, ...] = ()


class _Table(_Plain, frozen=True, kw_only=True):
    bwrap: Annotated[_Path | None, Meta(description="the path of the program, in quotes")] = None
    agents: Annotated[dict[str, _Path], Meta(description='a table such as { codex = "/opt/codex/bin/codex" }')] = {}
    folders: Annotated[tuple[_Path, ...], Meta(description='a list of paths, such as ["/opt/node"]')] = ()


def read_sandbox(value: object, folder: Path) -> SandboxSettings:
    """Relative paths start at `folder`."""

    def tidied(path: str) -> Path:
        return Path(os.path.normpath(located(path, folder)))

    table = read_table(value, _Table, _TABLE)
    for name in table.agents:
        if not re.fullmatch(r"[a-z][a-z0-9-]*", name):
            raise Mistake((*_TABLE, "agents", name), 'must be Harbor\'s name for an agent, such as "claude-code"')
    paths: dict[str, Any] = {
        "bwrap": tidied(table.bwrap) if table.bwrap else None,
        "agents": {name: tidied(path) for name, path in table.agents.items()},
        "folders": tuple(map(tidied, table.folders)),
    }
    if Path("/") in paths["folders"]:
        raise Mistake((*_TABLE, "folders"), "cannot hold the root folder. Name the folders that tasks need")
    return SandboxSettings(**msgspec.structs.asdict(table) | paths)
