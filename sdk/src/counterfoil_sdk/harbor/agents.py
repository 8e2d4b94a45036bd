"""Subclasses of Harbor's agents that call through Counterfoil, each trial with a key of its own.

Harbor builds a trial's agent before it runs any hook, so only the agent's constructor can lease that key. The subclass
of the agent NAME has the import path `counterfoil_sdk.harbor.agents:NAME`. That path is saved with the job, so a job
that is resumed without the plug-in cannot fall back to a provider's key.
"""

import sys
from collections.abc import Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from harbor.agents.agent_auth_resolution import PROVIDERS, parse_model_name
from harbor.agents.factory import AgentFactory
from harbor.agents.installed.base import BaseInstalledAgent
from harbor.models.trial.config import AgentConfig

from counterfoil_sdk.errors import BackendError, CounterfoilError
from counterfoil_sdk.harbor.job import URL, ServerJob
from counterfoil_sdk.settings import is_loopback

SANDBOX_URL = "COUNTERFOIL_SANDBOX_URL"
_TRIAL_KEY = "COUNTERFOIL_TRIAL_API_KEY"  # Harbor removes the value of a variable with such a name from a job's files
_MODEL_FREE = ("oracle", "nop")
# The protocols that the gateway takes, best first, each with the path that its clients expect in a base URL.
_PATHS = {"openai_chat_completions": "/v1", "openai_responses": "/v1", "anthropic_messages": ""}


def refuse(reason: object) -> NoReturn:
    """Stop Harbor with a message and no stack trace, before or after its trials."""
    raise SystemExit(f"counterfoil: {reason}")


def abort_job(reason: object) -> NoReturn:
    """Do the same from within a trial. After SystemExit, the other trials could not remove their sandboxes."""
    sys.excepthook = lambda *_: sys.stderr.write(f"counterfoil: {reason}\n")
    raise CounterfoilError(reason)


@dataclass(frozen=True)
class Gateway:
    """Where the agents of the running job get their keys and send their calls."""

    job: ServerJob
    sandbox_url: str | None  # the server's URL as a sandbox reaches it, if that differs

    def url_for(self, agent: Any) -> str:
        """Return the server's URL for an agent class. Raise ValueError if its sandbox could not reach the server."""
        if not issubclass(agent, BaseInstalledAgent):
            return self.job.url  # it calls from Harbor's own process
        if self.sandbox_url is None and is_loopback(self.job.url):
            raise ValueError(
                f"it calls its model from inside the sandbox, which cannot reach {self.job.url}. Set {SANDBOX_URL} "
                f"to a URL of the server that the sandbox can reach, or use such a URL in {URL}."
            )
        return self.sandbox_url or self.job.url

    def route(self, agent: Any, model: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
        """Return the constructor arguments that send an agent class to the gateway. Raise ValueError if none can."""
        if agent.MODEL_CONNECTION is None or not agent.capabilities.base_url:
            raise ValueError("it takes no base URL. An agent needs `capabilities.base_url` and a `MODEL_CONNECTION`.")
        spec, chosen = agent.MODEL_CONNECTION, options.get("model_api_format")
        parsing = {"skip_model_parsing": bool(options.get("skip_model_parsing"))}
        provider = model and parse_model_name(model, **parsing)[0]
        provider = provider if provider in PROVIDERS else spec.default_provider
        defaults = spec.default_api_format_by_provider
        usual = defaults.get(provider, defaults.get("default"))
        protocol = chosen or usual or (provider in PROVIDERS and PROVIDERS[provider].default_api_format) or None
        if protocol not in _PATHS and not chosen:
            chosen = next((each for each in _PATHS if each in spec.supported_api_formats), None)
            protocol = chosen or protocol or "openai_chat_completions"
        if protocol not in _PATHS:
            raise ValueError(f"it speaks {protocol}, and Counterfoil takes only {', '.join(_PATHS)}.")
        url = self.url_for(agent) + _PATHS[protocol]
        if not chosen and protocol in spec.supported_api_formats:
            plain = agent.resolve_model_connection_config(model, lambda *_: None, base_url=url, **parsing)
            chosen = None if plain.can_configure_base_url else protocol  # some take a URL only with its protocol
        return {"base_url": url, "model_api_format": chosen}


GATEWAY: ContextVar[Gateway] = ContextVar("gateway")  # set by the plug-in, and inherited by the tasks of the trials


def is_metered(config: Any) -> bool:
    return bool(config.import_path and config.import_path.startswith(f"{__name__}:"))


def meter(config: Any, gateway: Gateway) -> None:
    """Replace the agent in a config of Harbor's with its subclass. Raise ValueError if it cannot be metered."""
    if config.name in _MODEL_FREE:
        return
    agent = AgentFactory.get_agent_class_from_config(config)
    try:
        if config.base_url or config.model_api_key_name or config.kwargs.keys() & {"base_url", "api_base"}:
            raise ValueError("the plug-in sets its base URL and its key, so leave out --base-url and --api-key-name.")
        options = {"model_api_format": config.model_api_format, "skip_model_parsing": config.skip_model_parsing}
        options |= gateway.route(agent, config.model_name, options)
        # This raises if the agent's own options tie it to another endpoint.
        agent.resolve_model_connection_for_execution(
            config.model_name,
            lambda *names: next(((name, "key") for name in names if name == _TRIAL_KEY), None),
            model_api_key_name=_TRIAL_KEY,
            explicit_env=config.env,
            kwargs=config.kwargs,
            **options,
        )
    except ValueError as error:
        raise ValueError(f"The agent {agent.name()} cannot be metered: {error}") from None
    if not is_metered(config):
        # A name would win over the import path.
        config.import_path, config.name = f"{__name__}:{config.name or config.import_path}", None


@cache
def __getattr__(name: str) -> type:
    if name.startswith("_"):
        raise AttributeError(name)
    try:
        agent: Any = AgentFactory.get_agent_class_from_config(AgentConfig(name=name))
    except ValueError as error:
        raise AttributeError(str(error)) from error

    class Metered(agent):  # type: ignore[misc]
        def __init__(self, logs_dir: Path, model_name: str | None = None, **options: Any) -> None:
            if (gateway := GATEWAY.get(None)) is None:
                abort_job("This job is metered. Resume it with `--plugin counterfoil`.")
            options |= gateway.route(agent, model_name, options)
            try:
                key = gateway.job.lease_key(logs_dir.parent.name, agent.name(), model_name)
            except BackendError as error:
                abort_job(f"{logs_dir.parent.name} got no key, so the job stops here. {error}")
            options["extra_env"] = {**(options.get("extra_env") or {}), _TRIAL_KEY: key}
            super().__init__(logs_dir=logs_dir, model_name=model_name, model_api_key_name=_TRIAL_KEY, **options)

        @classmethod
        def resolve_model_connection_for_execution(cls, model_name: str | None, *args: Any, **options: Any) -> Any:
            # Harbor also asks this of the class, to print where the agent will call.
            if not options.get("base_url") and (gateway := GATEWAY.get(None)):
                options |= gateway.route(agent, model_name, options)
            return super().resolve_model_connection_for_execution(model_name, *args, **options)

        @classmethod
        def check_model_credentials(cls, *args: Any, **options: Any) -> None:
            """Ask for no provider's key when the job is resumed."""

    return Metered
