"""The message that the server prints when it starts."""

import json
import shlex

from counterfoil import __version__
from counterfoil.config import Config
from counterfoil.profiles.providers import PROFILES
from counterfoil.server.options import Options

_HOW_TO_ADD_A_PROVIDER = """\
No provider is set up, so no model can be called yet. Do one of these and start again:
  export OPENAI_API_KEY=...               or ANTHROPIC_API_KEY, or OPENROUTER_API_KEY
  add --upstream http://127.0.0.1:11434   for Ollama, vLLM or llama.cpp
  write a counterfoil.toml                see docs/reference/configuration.md"""


def build_banner(url: str, options: Options, database: str, new_key: str | None, link_token: str | None) -> str:
    lines = [f"Counterfoil {__version__} is listening on {url}", f"  Records    {database}"]
    lines += [f"  Workers    {options.workers}"] if options.workers > 1 else []
    config, reached_at = options.config, options.public_url or url.replace("0.0.0.0", "127.0.0.1")
    lines += [f"  Console    {reached_at}/" + (f"login?token={link_token}" if link_token else "")]
    lines += [f"  Provider   {provider.name}: {provider.base_url}" for provider in config.providers]
    if new_key:
        lines += ["", "Admin key (shown only now):", f"  {new_key}"]
    if config.providers:
        lines += ["", *_first_call(reached_at, config, new_key)]
    else:
        lines += ["", _HOW_TO_ADD_A_PROVIDER]
    return "\n".join(lines) + "\n"


def _first_call(url: str, config: Config, key: str | None) -> list[str]:
    authorization = f'-H "Authorization: Bearer {key or "$COUNTERFOIL_ADMIN_KEY"}"'
    heading = "Try it:" if key else "Try it, with your key in COUNTERFOIL_ADMIN_KEY:"
    named = [
        (route.pattern, route.targets[0].provider)
        for route in config.routes
        if not route.is_glob and {"chat", "messages"} & set(route.targets[0].provider.protocols)
    ]
    # A provider behind a proxy has no profile, but may be named after one.
    usual = [(name, each) for each in config.providers if (name := PROFILES.get(each.name, each.profile).example_model)]
    if not (named or usual):
        # Only the provider knows what its models are called.
        model, provider = "MODEL", config.providers[0]
        first = [f"  curl {url}/v1/models {authorization}", "Then, with one of those ids for MODEL:"]
    else:
        (model, provider), first = (named or usual)[0], []
    body: dict[str, object] = {"model": model, "messages": [{"role": "user", "content": "Hello"}]}
    if "chat" in provider.protocols:
        call = f"curl {url}/v1/chat/completions {authorization}"
    else:
        call = f'curl {url}/v1/messages {authorization} -H "anthropic-version: 2023-06-01"'
        body["max_tokens"] = 100
    return [heading, *first, f"  {call} -d {shlex.quote(json.dumps(body))}"]
