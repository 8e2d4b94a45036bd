"""Puts the file, the environment and `--upstream` together."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from counterfoil.config.file import read_config_file
from counterfoil.config.providers import config_from_environment, upstream_provider
from counterfoil.config.types import Config

DEFAULT_FILE = Path("counterfoil.toml")


def load_config(path: Path | None, upstream: str | None, env: Mapping[str, str]) -> Config:
    """`upstream` takes every model that the file does not route, and keys in the environment are then left alone.

    Someone who asks for a local server does not expect some of their prompts to go to a hosted one.
    """
    if path is None and DEFAULT_FILE.exists():
        path = DEFAULT_FILE
    if upstream is None:
        return read_config_file(path, env, config_from_environment) if path else config_from_environment(env)

    provider = upstream_provider(upstream, env)
    local = Config.of(provider)
    config = read_config_file(path, env, lambda _: local) if path else local
    if provider not in config.providers:
        config = replace(config, providers=config.providers + local.providers, routes=config.routes + local.routes)
    return replace(config, upstream=upstream)


def load_worker_config(path: Path | None) -> Config:
    """Leaves out what names variables, since a worker calls no provider and so holds no keys."""
    if path is None and not DEFAULT_FILE.exists():
        return Config()
    unread = ("providers", "models", "budgets", "ledger", "mcp_servers")
    return read_config_file(path or DEFAULT_FILE, {}, lambda _: Config(), unread)
