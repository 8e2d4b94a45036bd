"""The table [runs]."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated
from urllib.parse import urlsplit

from msgspec import Meta, Struct
from msgspec.structs import replace

from counterfoil.config.sandbox import SandboxSettings, read_sandbox
from counterfoil.config.tables import Mistake, as_table, read_table
from counterfoil.config.values import Switch, Text
from counterfoil.files import located

_Count = Annotated[int, Meta(ge=1, le=10_000, description="a whole number from 1 to 10000")]
_Megabytes = Annotated[int, Meta(ge=1, le=1 << 20, description="a whole number of MiB, 1 or more")]


class JobSettings(Struct, frozen=True):
    workspace_quota: _Count = 4
    jobs_per_worker: _Count = 4
    max_concurrent_trials: _Count = 4
    serve_runs_jobs: Switch = True
    worker_timeout_seconds: Annotated[float, Meta(ge=1, le=3600, description="1 to 3600 seconds")] = 15
    artifacts: Annotated[Text, Meta(description='a folder or a URL in quotes, such as "s3://bucket/runs"')] = ""
    allow_archive_hosts: Annotated[
        tuple[str, ...], Meta(description='a list of names, addresses or networks, such as ["127.0.0.1"]')
    ] = ()
    max_archive_mb: _Megabytes = 256
    max_unpacked_mb: _Megabytes = 1024


@dataclass(frozen=True)
class RunSettings:
    jobs: JobSettings = field(default_factory=JobSettings)
    sandbox: SandboxSettings = field(default_factory=SandboxSettings)


def read_runs(value: object, folder: Path) -> RunSettings:
    table = dict(as_table(value, ("runs",)))
    sandbox = read_sandbox(table.pop("sandbox", {}), folder)
    jobs = read_table(table, JobSettings, ("runs",))
    return RunSettings(replace(jobs, artifacts=_location(jobs.artifacts, folder)), sandbox)


def _location(given: str, folder: Path) -> str:
    if "://" not in given:
        return given and str(located(given, folder))
    if "?" in given or urlsplit(given.replace("[", "").replace("]", "")).password:
        problem = "is stored with each job, so it must hold no password or query. Use the store's own variables"
        raise Mistake(("runs", "artifacts"), problem)
    return given
