"""Lists the agents that a trial can use, and points each at the gateway."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from counterfoil.config.runs import SandboxSettings
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.host import find_program

# Harbor's name for each protocol, the prefix that it expects before a model, and the path after the gateway's URL.
_PROTOCOLS = {
    "chat": ("openai_chat_completions", "openai", "/v1"),
    "responses": ("openai_responses", "openai", "/v1"),
    "messages": ("anthropic_messages", "anthropic", ""),
}


@dataclass(frozen=True)
class Agent:
    """How to run one of Harbor's agents: its program, the protocols that it speaks, and its options."""

    command: str | None = None  # the program that the sandbox needs
    protocols: Sequence[str] = ()
    options: Mapping[str, object] = field(default_factory=dict)
    env: Mapping[str, str] = field(default_factory=dict)
    calls_from_harbor: bool = False
    takes_bare_model: bool = False  # then Harbor need not load LiteLLM, which takes seconds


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


def get_agent(name: str, settings: SandboxSettings) -> Agent:
    if name in AGENTS:
        return AGENTS[name]
    if name in settings.agents:
        return Agent(settings.agents[name].name, tuple(_PROTOCOLS), _SKIP_INSTALL)
    choices = ", ".join({**AGENTS, **settings.agents})
    raise RunError(
        "AgentNotInstalledError",
        f"The agent {name} is not installed here. The choices are {choices}, "
        "and others of Harbor's once the operator names their programs under [runs.sandbox.agents].",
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
    if not agent.protocols:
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
    return {
        "model_name": model if agent.takes_bare_model else f"{prefix}/{model}",
        "skip_model_parsing": agent.takes_bare_model,
        "model_api_format": api_format if name in AGENTS else None,
        "base_url": gateway + suffix,
    }
