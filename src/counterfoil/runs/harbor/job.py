"""What goes into a trial, and what comes of it.

What Harbor is given for one trial, whichever the sandbox: its job config and its environment.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from counterfoil.config.runs import SandboxSettings
from counterfoil.runs.harbor.agents import Agent, model_config
from counterfoil.runs.harbor.mounts import HostMounts
from counterfoil.runs.harbor.tasks import TaskRequirements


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


OFFLINE = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1"}
_IDS = ("SANDBOX_CORRELATION_ID", "HARBOR_TRACE_ID", "SANDBOX_JOB_ID")


@dataclass(frozen=True)
class HarborJob:
    trial: Trial
    agent: Agent
    needs: TaskRequirements
    loan: HostMounts
    settings: SandboxSettings

    @property
    def memory_mb(self) -> int:
        return min(self.needs.memory_mb or self.settings.memory_mb, self.settings.memory_mb)

    @property
    def plugin_limits(self) -> dict[str, int]:
        return {"output_mb": self.settings.output_mb, "artifacts_mb": self.settings.artifacts_mb}

    def config(self, task: Path, folder: Path, gateway: str, environment: Mapping[str, object]) -> dict[str, object]:
        """With the paths and the gateway's address as Harbor and the agent see them."""
        trial, longest = self.trial, self.settings.agent_seconds
        agent = {
            "name": trial.harbor_agent,
            "kwargs": self.agent.options,
            # By reference, or Harbor would expand an id that looks like one.
            "env": {**self.agent.env, **{name: f"${{{name}}}" for name in _IDS}},
            "override_timeout_sec": trial.timeout_sec or (None if self.needs.has_timeout else longest),
            "max_timeout_sec": longest,
            **model_config(trial.harbor_agent, self.agent, trial.model, trial.protocols, gateway),
        }
        return {
            "job_name": folder.name,
            "jobs_dir": str(folder.parent),
            "tasks": [{"path": str(task)}],
            "agents": [agent],
            "environment": environment,
            "verifier": {"disable": not trial.verify},
            "retry": {"max_retries": 0},
        }

    def env(self, home: Path, plugins: Path, gateway: str) -> dict[str, str]:
        """A task can read all of this through ${NAME} in its task.toml."""
        trial = self.trial
        env = {"HOME": str(home), "TMPDIR": str(home), "PATH": "/usr/bin:/bin", "LANG": "C.UTF-8", "COLUMNS": "1000"}
        env |= {"PYTHONPATH": str(plugins), "PYTHONSAFEPATH": "1", **OFFLINE}
        env |= zip(_IDS, (trial.correlation_id, trial.correlation_id, trial.job_id), strict=True)
        env |= {"OPENAI_BASE_URL": f"{gateway}/v1", "ANTHROPIC_BASE_URL": gateway}
        return env | ({"OPENAI_API_KEY": trial.key, "ANTHROPIC_API_KEY": trial.key} if trial.key else {})
