"""Keeps providers' keys and the user's Counterfoil keys out of the sandboxes."""

import os
import re
import tomllib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from harbor.agents.agent_auth_resolution import PROVIDERS
from harbor.agents.factory import AgentFactory
from harbor.utils.env import resolve_env_vars

from counterfoil_sdk.harbor.job import API_KEY

_OWN_KEYS = (API_KEY, "COUNTERFOIL_ADMIN_KEY")
# With these, Harbor gives an agent the user's subscription login, which would also get round the gateway.
_LOGINS = ("ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_OAUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "CLAUDE_FORCE_OAUTH")
_LOGIN_FILES = ("CODEX_AUTH_JSON_PATH", "CODEX_FORCE_AUTH_JSON", "GEMINI_FORCE_OAUTH", "GEMINI_OAUTH_CREDS_PATH")
# Harbor lists these as providers' keys, but tasks and environments need them for other things.
_OTHER_USES = frozenset({"GITHUB_TOKEN", "HF_TOKEN", "DATABRICKS_TOKEN", "VERTEXAI_PROJECT"})
_REFERENCE = re.compile(r"\$\{(\w+)\}")
_MIN_SECRET = 8  # a shorter value is a placeholder or a switch


def withhold_keys(config: Any) -> set[str]:
    """Remove all keys from the environment, from which Harbor and tasks copy variables, and return their names.

    Raise ValueError if the job's config would pass one on anyway.
    """
    names = {name for provider in PROVIDERS.values() for name in provider.api_key_candidate_names}
    for agent in config.agents:
        if spec := AgentFactory.get_agent_class_from_config(agent).MODEL_CONNECTION:
            names.update(spec.agent_provider_access.api_key_candidate_names)
    names = names - _OTHER_USES | {*_OWN_KEYS, *_LOGINS, *_LOGIN_FILES}
    secrets = {value for name in names if len(value := os.environ.get(name, "").strip()) >= _MIN_SECRET}

    def has_secret(value: object) -> bool:
        return any(secret in str(value) for secret in secrets)

    given = [(each.env, each.kwargs, "--ae", "--ak") for each in config.agents]
    given.append((config.environment.env, {}, "the environment's `env`", ""))
    for env, options, env_source, options_source in given:
        for name, value in resolve_env_vars(env).items():
            if name in names or has_secret(value):
                raise ValueError(f"{name} in {env_source} would put a key into the sandbox. Leave it out.")
        for name, value in options.items():
            if name == "api_key" or has_secret(value):
                raise ValueError(f"{name} in {options_source} would give the agent another key. Leave it out.")
    for name, value in resolve_env_vars(config.verifier.env).items():
        if has_secret(value):
            raise ValueError(f"{name} in --ve would put a key into the sandbox. Give the tests a key of their own.")
    withheld = {name for name, value in os.environ.items() if name in names or has_secret(value)}
    for name in withheld:
        del os.environ[name]
    return withheld


def check_task(task: Path, withheld: set[str], verifier_env: Mapping[str, str]) -> None:
    """Raise ValueError if a task needs a variable that was withheld, which would fail only after its agent has run."""
    settings = tomllib.loads((task / "task.toml").read_text(encoding="utf-8"))
    for table, name, value in _variables(settings, ""):
        is_replaced = table == "verifier" and name in verifier_env
        if (found := _REFERENCE.fullmatch(value)) and found[1] in withheld and not is_replaced:
            advice = f" Give its tests a key of their own with `--ve {name}=...`." if table == "verifier" else ""
            raise ValueError(f"The task {task.name} asks for {found[1]}, which must not enter a sandbox.{advice}")


def _variables(settings: object, table: str) -> Iterator[tuple[str, str, str]]:
    """Yield the table, name and value of each variable that a task's settings give to a sandbox."""
    if isinstance(settings, list):
        for step in settings:
            yield from _variables(step, table)
    elif isinstance(settings, dict):
        for name, value in settings.items():
            if name == "env" and isinstance(value, dict):
                yield from ((table, variable, str(text)) for variable, text in value.items())
            elif name not in ("solution", "metadata"):
                yield from _variables(value, name)
