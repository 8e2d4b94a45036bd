"""Providers that need no config file: those in the environment, and the one of `--upstream`."""

from collections.abc import Mapping
from dataclasses import replace
from urllib.parse import urlsplit

from counterfoil.config.checks import checked_url, key_from
from counterfoil.config.presets import host_searches
from counterfoil.config.types import Config, ModelRoute, Provider, Target


def upstream_provider(url: str, env: Mapping[str, str]) -> Provider:
    url = checked_url(url, "--upstream")
    url = url if urlsplit(url).path else f"{url}/v1"
    return Provider("upstream", url, key_from(env, "COUNTERFOIL_UPSTREAM_KEY"), searches_itself=host_searches(url))


def config_from_environment(env: Mapping[str, str]) -> Config:
    """Claude models go to Anthropic, `vendor/model` names to OpenRouter, and the rest to OpenAI.

    Where that provider is absent or cannot take the protocol, the next one in the route takes the call. It does not
    take one that has failed: nobody asked for their prompts to go to a second company.
    """

    def base_url(variable: str, default: str) -> str:
        return checked_url(env.get(variable) or default, variable)

    found = {}
    if key := key_from(env, "OPENAI_API_KEY"):
        url = base_url("OPENAI_BASE_URL", "https://api.openai.com/v1")
        # Another server under this variable, such as llama.cpp, may well speak Messages too.
        found["openai"] = (
            Provider("openai", url, key, ("chat", "responses", "embeddings", "images"))
            if urlsplit(url).hostname == "api.openai.com" or env.get("ANTHROPIC_API_KEY")
            else Provider("openai", url, key)
        )
    if key := key_from(env, "ANTHROPIC_API_KEY"):
        # Anthropic's SDKs add the /v1 themselves, so the variable usually lacks it.
        url = base_url("ANTHROPIC_BASE_URL", "https://api.anthropic.com").removesuffix("/v1") + "/v1"
        found["anthropic"] = Provider("anthropic", url, key, ("messages", "chat"))
    if key := key_from(env, "OPENROUTER_API_KEY"):
        url = base_url("OPENROUTER_BASE_URL", "https://openrouter.ai/api/v1")
        found["openrouter"] = Provider("openrouter", url, key, auth="bearer")
    found = {name: replace(each, searches_itself=host_searches(each.base_url)) for name, each in found.items()}

    orders = {
        "claude-*": ("anthropic", "openrouter", "openai"),
        "*/*": ("openrouter", "openai", "anthropic"),
        "*": ("openai", "anthropic", "openrouter"),
    }
    routes = tuple(
        ModelRoute(pattern, tuple(Target(found[name]) for name in order if name in found), falls_back=False)
        for pattern, order in orders.items()
    )
    return Config(tuple(found.values()), routes if found else ())


def subscriptions(upstream: str | None) -> Config:
    """For agents that are signed in: each call goes out with its own login."""
    if upstream:
        found: tuple[Provider, ...] = (replace(upstream_provider(upstream, {}), auth="client", is_notional=True),)
    else:
        found = (
            Provider("anthropic", "https://api.anthropic.com/v1", None, ("messages",), "client", is_notional=True),
            Provider(
                "openai", "https://chatgpt.com/backend-api/codex", None, ("responses",), "client", is_notional=True
            ),
        )
    return Config.of(*(replace(each, searches_itself=each.searches_itself or not upstream) for each in found))
