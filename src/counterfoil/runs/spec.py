"""The stored description of a job. Field names are part of the stored format."""

import msgspec
from msgspec import Struct

from counterfoil.access.install_secret import InstallSecret

_PURPOSE = "jobs"


class AgentSpec(Struct, frozen=True):
    """One agent of a job, with the model that it calls."""

    name: str
    harbor_agent: str
    model: str | None  # as it was submitted
    gateway_model: str | None = None
    protocols: tuple[str, ...] = ()  # empty if no provider can serve it


class JobSpec(Struct, frozen=True, kw_only=True):
    """The work that a job must do. It may hold an instruction or a signed URL, so it is stored encrypted."""

    version: int = 1
    agents: tuple[AgentSpec, ...]
    instruction: str | None = None
    archive_url: str | None = None
    tasks: tuple[str, ...] = ()  # empty for all
    attempts: int = 1
    only: tuple[tuple[str, str, int], ...] = ()  # for a rerun: the (task, agent, attempt) of each trial
    concurrency: int = 1
    trial_budget: int | None = None  # picodollars
    timeout_sec: float | None = None
    accept_host_tools: bool = False

    def sealed(self, secret: InstallSecret) -> bytes:
        return secret.seal(_PURPOSE, msgspec.json.encode(self))

    @classmethod
    def unsealed(cls, sealed: bytes, secret: InstallSecret) -> "JobSpec":
        return msgspec.json.decode(secret.unseal(_PURPOSE, sealed), type=cls)
