"""What goes into a trial, and what comes of it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Trial:
    task: Path  # untrusted
    folder: Path  # becomes Harbor's job directory
    harbor_agent: str
    model: str | None  # as the gateway must receive it
    protocols: tuple[str, ...]  # in which the gateway serves the model, the best first
    key: str | None = field(repr=False)
    gateway_url: str  # as this host reaches it, without /v1
    correlation_id: str
    job_id: str
    timeout_sec: float | None  # for the agent. Without it the task's own holds, within the operator's limit
    accept_host_tools: bool
    verify: bool


@dataclass(frozen=True)
class Outcome:
    reward: float | None
    rewards: Mapping[str, float]
    error_type: str | None
    error: str | None
    phases: Mapping[str, tuple[int, int]]  # when each began and ended, in microseconds since 1970
    sandbox: str  # "docker", "bubblewrap", or "none" for a trial that failed for want of one
