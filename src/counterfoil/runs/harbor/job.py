"""The inputs and the outcome of a trial, and the config that Harbor is given for it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from counterfoil.config.runs import SandboxSettings
from counterfoil.runs.harbor.agents import Agent, model_config
from counterfoil.runs.harbor.host import HostMounts
from counterfoil.runs.harbor.tasks import TaskRequirements

OFFLINE = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1"}
_IDS = ("SANDBOX_CORRELATION_ID", "HARBOR_TRACE_ID", "SANDBOX_JOB_ID")


@dataclass(frozen=True)
class Trial:
    """One agent's attempt at one task, as Harbor is asked to run it."""

    task: Path  # untrusted
    directory: Path  # becomes Harbor's job directory
    harbor_agent: str
    model: str | None  # as the gateway must receive it
    protocols: tuple[str, ...]  # those in which the gateway serves the model, best first
    key: str | None = field(repr=False)
    gateway_url: str  # as this host reaches it, without /v1
    correlation_id: str
    job_id: str
    timeout_sec: float | None  # the agent's limit. None means the task's, capped by the operator's
    accept_host_tools: bool
    verify: bool


@dataclass(frozen=True)
class Outcome:
    """The rewards, error and timings of a finished trial."""

    reward: float | None
    rewards: Mapping[str, float]
    error_type: str | None
    error: str | None
    phases: Mapping[str, tuple[int, int]]  # when each began and ended, in microseconds since 1970
    sandbox: str  # "docker", "bubblewrap", or "none" for a trial that failed because there is no sandbox


@dataclass(frozen=True)
class HarborJob:
    """A trial with its agent, mounts and limits resolved, ready for either sandbox engine."""

    trial: Trial
    agent: Agent
    requirements: TaskRequirements
    mounts: HostMounts
    settings: SandboxSettings

    @property
    def memory_mb(self) -> int:
        return min(self.requirements.memory_mb or self.settings.memory_mb, self.settings.memory_mb)

    @property
    def plugin_limits(self) -> dict[str, int]:
        return {"output_mb": self.settings.output_mb, "artifacts_mb": self.settings.artifacts_mb}

    def config(self, task: Path, directory: Path, gateway: str, environment: Mapping[str, object]) -> dict[str, object]:
        """Return Harbor's job config. Pass the paths and the gateway's URL as Harbor and the agent see them."""
        trial, longest = self.trial, self.settings.agent_seconds
        agent = {
            "name": trial.harbor_agent,
            "kwargs": self.agent.options,
            # By reference, or Harbor would expand an id that looks like one.
            "env": {**self.agent.env, **{name: f"${{{name}}}" for name in _IDS}},
            "override_timeout_sec": trial.timeout_sec or (None if self.requirements.has_timeout else longest),
            "max_timeout_sec": longest,
            **model_config(trial.harbor_agent, self.agent, trial.model, trial.protocols, gateway),
        }
        return {
            "job_name": directory.name,
            "jobs_dir": str(directory.parent),
            "tasks": [{"path": str(task)}],
            "agents": [agent],
            "environment": environment,
            "verifier": {"disable": not trial.verify},
            "retry": {"max_retries": 0},
        }

    def env(self, home: Path, plugins: Path, gateway: str) -> dict[str, str]:
        """Return Harbor's environment variables. A task can read them all through ${NAME} in its task.toml."""
        trial = self.trial
        env = {"HOME": str(home), "TMPDIR": str(home), "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "COLUMNS": "1000"}
        env |= {"PYTHONPATH": str(plugins), "PYTHONSAFEPATH": "1", **OFFLINE}
        env |= zip(_IDS, (trial.correlation_id, trial.correlation_id, trial.job_id), strict=True)
        env |= {"OPENAI_BASE_URL": f"{gateway}/v1", "ANTHROPIC_BASE_URL": gateway}
        return env | ({"OPENAI_API_KEY": trial.key, "ANTHROPIC_API_KEY": trial.key} if trial.key else {})
