"""What Harbor is given for one trial, whichever the sandbox: its job config and its environment."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from counterfoil.config.runs import SandboxSettings
from counterfoil.runs.harbor.agents import Agent, connection
from counterfoil.runs.harbor.mounts import HostMounts
from counterfoil.runs.harbor.tasks import TaskRequirements
from counterfoil.runs.harbor.types import Trial

OFFLINE = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1"}
_IDS = ("SANDBOX_CORRELATION_ID", "HARBOR_TRACE_ID", "SANDBOX_JOB_ID")


@dataclass(frozen=True)
class Job:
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
            **connection(trial.harbor_agent, self.agent, trial.model, trial.protocols, gateway),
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
