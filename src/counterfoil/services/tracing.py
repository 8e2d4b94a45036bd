"""Sets tracing up for a process, and keeps it in step with what members choose."""

import logging
from collections.abc import Mapping
from functools import partial

from counterfoil.access.addresses import guarded_session
from counterfoil.access.install_secret import InstallSecret
from counterfoil.access.keyring import Keyring
from counterfoil.access.secrets import ADMIN_KEY
from counterfoil.config import Config, LoggingSettings
from counterfoil.config.checks import key_from
from counterfoil.config.web_search import search_keys
from counterfoil.errors import ConfigError
from counterfoil.records.gate import Gate
from counterfoil.store.member_tracing import MemberTracing
from counterfoil.tracing.destinations import langfuse_at, secrets_in
from counterfoil.tracing.tracer import Tracing

logger = logging.getLogger(__name__)


def start_tracing(keyring: Keyring, secret: InstallSecret, config: Config, env: Mapping[str, str]) -> Tracing:
    """A member's change holds from the keyring's next refresh. The caller closes what this returns."""
    gate = Gate.under(LoggingSettings(), server_secrets(secret, config, env))
    tracing = Tracing(env, gate, partial(guarded_session, config.tracing.allow_hosts))
    followed: Mapping[int, MemberTracing] = {}

    def follow() -> None:
        nonlocal followed
        if keyring.tracing == followed:
            return
        followed, destinations = keyring.tracing, {}
        for member_id, chosen in followed.items():
            name = langfuse_of(member_id)
            try:
                if chosen.enabled:
                    secret_key = secret.unseal(name, chosen.sealed_secret_key).decode()
                    destinations[member_id] = langfuse_at(chosen.host, chosen.public_key, secret_key, name, member_id)
            except ConfigError as error:
                logger.warning("%s Nothing is sent there until its secret key is set again.", error)
        tracing.follow(destinations)

    keyring.watch(follow)
    follow()
    return tracing


def server_secrets(secret: InstallSecret, config: Config, env: Mapping[str, str]) -> list[str | None]:
    """What the privacy gate hides wherever it turns up."""
    provider_keys = (each for provider in config.providers for each in provider.secrets)
    mcp_secrets = (each for server in config.mcp_servers for each in server.secrets)
    return [
        key_from(env, ADMIN_KEY),
        secret.text,
        *mcp_secrets,
        *provider_keys,
        *secrets_in(env),
        *search_keys(env).values(),
    ]


def langfuse_of(member_id: int) -> str:
    """Its name in the log, and the purpose that its secret key is sealed for. So the words must stay as they are."""
    return f"the Langfuse of member {member_id}"
