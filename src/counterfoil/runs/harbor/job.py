"""The inputs and the outcome of a trial: the agents, each pointed at the gateway, and the config for Harbor."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from counterfoil.config.runs import SandboxSettings
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.host import HostMounts, find_program
from counterfoil.runs.harbor.tasks import TaskRequirements

# Harbor's name for each protocol, the prefix that it expects before a model, and the path after the gateway's URL.
_PROTOCOLS = {
    "chat": ("openai_chat_completions", "openai", "/v1"),
    "responses": ("openai_responses", "openai", "/v1"),
    "messages": ("anthropic_messages", "anthropic", ""),
}

_CODEX_FEATURES = "apps daemon_auto_start daemon_updates plugins remote_plugin unbounded_connection_retries"
_CODEX = {
    # A provider of its own keeps Codex from trying a WebSocket first.
    "model_provider": "gateway",
    "model_providers": {"gateway": {"name": "gateway", "wire_api": "responses", "env_key": "OPENAI_API_KEY"}},
    "check_for_update_on_startup": False,
    "web_search": "disabled",
    "analytics": {"enabled": False},
    "feedback": {"enabled": False},
    "features": dict.fromkeys(_CODEX_FEATURES.split(), False),
}
_SKIP_INSTALL = {"skip_install": True}

OFFLINE = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True", "HF_HUB_OFFLINE": "1"}
_IDS = ("SANDBOX_CORRELATION_ID", "HARBOR_TRACE_ID", "SANDBOX_JOB_ID")


@dataclass(frozen=True)
class Agent:
    """How to run one of Harbor's agents: its program, the protocols that it speaks, and its options."""

    command: str | None = None  # the program that the sandbox needs
    protocols: Sequence[str] = ()
    options: Mapping[str, object] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    calls_from_harbor: bool = False
    takes_bare_model: bool = False  # then Harbor need not load LiteLLM, which takes seconds
    import_path: str | None = None  # the class of a custom agent
    python_path: Sequence[Path] = ()  # where Harbor finds that class


AGENTS: Mapping[str, Agent] = {
    "oracle": Agent(),
    "nop": Agent(),
    "terminus-2": Agent("tmux", tuple(_PROTOCOLS), {"record_terminal_session": False}, calls_from_harbor=True),
    "codex": Agent("codex", ["responses"], _SKIP_INSTALL | {"config": _CODEX}, takes_bare_model=True),
    "claude-code": Agent(
        "claude",
        ["messages"],
        _SKIP_INSTALL,
        dict.fromkeys(["DISABLE_AUTOUPDATER", "DISABLE_ERROR_REPORTING", "DISABLE_TELEMETRY"], "1"),
        takes_bare_model=True,
    ),
    "mini-swe-agent": Agent(
        "mini-swe-agent",
        tuple(_PROTOCOLS),
        _SKIP_INSTALL,
        # The gateway retries a provider's failures. The agent would wait minutes for a spent budget.
        {"LITELLM_LOCAL_MODEL_COST_MAP": "True", "MSWEA_MODEL_RETRY_STOP_AFTER_ATTEMPT": "1"},
    ),
}


# Harbor reads an agent's arguments outside the sandbox, so these are only the ones that name no file, URL or code.
_SAFE_KWARGS = {
    "terminus-2": "enable_summarize interleaved_thinking max_thinking_tokens max_turns parser_name temperature "
    "proactive_summarization_threshold reasoning_effort store_all_messages tmux_pane_height tmux_pane_width",
    "codex": "reasoning_effort reasoning_summary",
    "claude-code": "allowed_tools append_system_prompt disallowed_tools max_thinking_tokens max_turns reasoning_effort",
    "mini-swe-agent": "cost_limit max_tokens reasoning_effort",
}


def check_kwargs(name: str, kwargs: Iterable[str], settings: SandboxSettings) -> None:
    """Raise RunError if a member may not pass one of these arguments to the agent."""
    builtin = "" if name in settings.custom_agents else _SAFE_KWARGS.get(name, "")
    allowed = [*builtin.split(), *settings.agent_kwargs.get(name, ())]
    if refused := [each for each in kwargs if each not in allowed]:
        raise RunError(
            "AgentArgumentError",
            f"The agent {name} may not be given {', '.join(refused)} here. It takes {', '.join(allowed) or 'none'}. "
            "The operator can allow others under [runs.sandbox.agent_kwargs].",
        )


def get_agent(name: str, settings: SandboxSettings) -> Agent:
    if custom := settings.custom_agents.get(name):
        return Agent(
            protocols=tuple(_PROTOCOLS),
            calls_from_harbor=custom.calls_from == "harbor",
            import_path=custom.import_path,
            python_path=[Path(custom.path)] if custom.path else [],
        )
    if name in AGENTS:
        return AGENTS[name]
    if name in settings.agents:
        return Agent(settings.agents[name].name, tuple(_PROTOCOLS), _SKIP_INSTALL)
    choices = ", ".join({**AGENTS, **settings.agents, **settings.custom_agents})
    raise RunError(
        "AgentNotInstalledError",
        f"The agent {name} is not installed here. The choices are {choices}, "
        "and others once the operator names them under [runs.sandbox.agents] or [runs.sandbox.custom_agents].",
    )


def find_agent_program(name: str, command: str, settings: SandboxSettings, env: Mapping[str, str]) -> Path:
    program = settings.agents.get(name) or find_program(command, env)
    if program and program.is_file() and os.access(program, os.X_OK):
        return program
    reason = "the path under [runs.sandbox.agents] is not a program" if program else f"`{command}` is not on the PATH"
    raise RunError(
        "AgentNotInstalledError",
        f"The agent {name} is not installed here: {reason}. A sandbox cannot download it, so the operator has to "
        f"install `{command}`, or name its path under [runs.sandbox.agents].",
    )


def model_config(name: str, agent: Agent, model: str | None, offered: Sequence[str], gateway: str) -> dict[str, object]:
    """Return the fields of Harbor's agent config that say which model to call, and at which URL."""
    if not agent.protocols or (agent.import_path and not model):
        return {}
    if not model:
        raise RunError("ModelRequiredError", f"The agent {name} needs a model.")
    protocol = next((protocol for protocol in offered or agent.protocols if protocol in agent.protocols), None)
    if protocol is None:
        raise RunError(
            "ProtocolMismatchError",
            f"The agent {name} speaks {' or '.join(agent.protocols)}, "
            f"but the providers of {model} take only {', '.join(offered)}. Choose another agent or model.",
        )
    api_format, prefix, suffix = _PROTOCOLS[protocol]
    if agent.import_path:  # Harbor refuses a base URL unless the class has declared that it takes one
        return {"model_name": f"{prefix}/{model}"}
    return {
        "model_name": model if agent.takes_bare_model else f"{prefix}/{model}",
        "skip_model_parsing": agent.takes_bare_model,
        "model_api_format": api_format if name in AGENTS else None,
        "base_url": gateway + suffix,
    }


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
    kwargs: Mapping[str, object] = field(default_factory=dict)  # the member's arguments for the agent


@dataclass(frozen=True)
class Outcome:
    """The rewards, error and timings of a finished trial."""

    reward: float | None
    rewards: Mapping[str, float]
    error_type: str | None
    error: str | None
    phases: Mapping[str, tuple[int, int]]  # when each began and ended, in microseconds since 1970
    sandbox: str  # "docker", "bubblewrap", "host-tools", or "none" for a trial that failed because there is no sandbox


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
            "name": self.agent.import_path or trial.harbor_agent,
            "kwargs": {**self.agent.options, **trial.kwargs},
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
        env |= {
            "PYTHONPATH": os.pathsep.join(map(str, [plugins, *self.agent.python_path])),
            "PYTHONSAFEPATH": "1",
            **OFFLINE,
        }
        env |= zip(_IDS, (trial.correlation_id, trial.correlation_id, trial.job_id), strict=True)
        env |= {"OPENAI_BASE_URL": f"{gateway}/v1", "ANTHROPIC_BASE_URL": gateway}
        return env | ({"OPENAI_API_KEY": trial.key, "ANTHROPIC_API_KEY": trial.key} if trial.key else {})
