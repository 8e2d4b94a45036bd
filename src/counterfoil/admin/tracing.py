"""Sets tracing up for a process, and keeps it in step with what members choose.

A member's own Langfuse, which then gets the spans of all their calls and runs.
"""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, BaseModel, Field, StrictBool

from counterfoil.access.audit import Redacted, differences
from counterfoil.access.cache import AccessCache
from counterfoil.access.context import ServiceContext
from counterfoil.access.install_secret import InstallSecret
from counterfoil.access.secrets import ADMIN_KEY
from counterfoil.admin.members import MemberService
from counterfoil.config import Config, LoggingSettings
from counterfoil.config.checks import is_http_url, key_from
from counterfoil.config.web_search import search_keys
from counterfoil.core.errors import ConfigError, HttpError
from counterfoil.records.privacy import PrivacyFilter
from counterfoil.store.access.directory import Member
from counterfoil.store.access.settings import MemberTracing, read_tracing, write_tracing
from counterfoil.store.database import Connection
from counterfoil.tracing.destinations import langfuse_at, secrets_in
from counterfoil.tracing.tracer import Tracing
from counterfoil.upstream.ssrf import PrivateAddress, SsrfGuard, guarded_session
from counterfoil.wire.jsontext import JsonObject

logger = logging.getLogger(__name__)


def start_tracing(access_cache: AccessCache, secret: InstallSecret, config: Config, env: Mapping[str, str]) -> Tracing:
    """A member's change holds from the keyring's next refresh. The caller closes what this returns."""
    privacy = PrivacyFilter.create(LoggingSettings(), server_secrets(secret, config, env))
    tracing = Tracing(env, privacy, partial(guarded_session, config.tracing.allow_hosts))
    followed: Mapping[int, MemberTracing] = {}

    def follow() -> None:
        nonlocal followed
        if access_cache.tracing == followed:
            return
        followed, destinations = access_cache.tracing, {}
        for member_id, chosen in followed.items():
            name = langfuse_of(member_id)
            try:
                if chosen.enabled:
                    secret_key = secret.unseal(name, chosen.sealed_secret_key).decode()
                    destinations[member_id] = langfuse_at(chosen.host, chosen.public_key, secret_key, name, member_id)
            except ConfigError as error:
                logger.warning("%s Nothing is sent there until its secret key is set again.", error)
        tracing.follow(destinations)

    access_cache.watch(follow)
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


def _base_url(url: str) -> str:
    if not is_http_url(url) or any(mark in url for mark in "@?#\\"):
        raise ValueError("must be an http or https URL with no password, query or fragment")
    return url.rstrip("/")


def _key(key: str) -> str:
    if not (key and key.isascii() and key.isprintable()) or " " in key or ":" in key:
        raise ValueError("is empty, or holds a character that cannot be part of a key")
    return key


def _public_key(key: str) -> str:
    if key.startswith("sk-"):
        raise ValueError("looks like the secret key. The public one starts with pk-")
    return key


_Key = Annotated[str, Field(max_length=256), AfterValidator(_key)]


class TracingChange(BaseModel, extra="forbid", str_strip_whitespace=True):
    host: Annotated[str, Field(max_length=256), AfterValidator(_base_url)] = ""
    public_key: Annotated[_Key, AfterValidator(_public_key)] = ""
    secret_key: Annotated[_Key, Field(repr=False)] = ""
    enabled: StrictBool | None = None


class TracingService:
    def __init__(self, context: ServiceContext) -> None:
        self._context = context

    def read(self, name: str) -> JsonObject:
        member = self._find(name)
        with self._context.database.read() as connection:
            return _view(read_tracing(connection).get(member.id))

    def update(self, name: str, wanted: TracingChange, secret: InstallSecret, allowed: Sequence[str]) -> JsonObject:
        member = self._find(name)
        if wanted.host:
            _check_host(wanted.host, allowed)
        with self._context.locked() as connection:
            before = read_tracing(connection).get(member.id)
            old = before or MemberTracing("", "", b"", enabled=True)
            host = wanted.host or old.host
            # The stored key would be sent to the new host, and so shown to whoever chose that.
            sealed = old.sealed_secret_key if host == old.host else b""
            if wanted.secret_key:
                sealed = secret.seal(langfuse_of(member.id), wanted.secret_key.encode())
            enabled = old.enabled if wanted.enabled is None else wanted.enabled
            after = MemberTracing(host, wanted.public_key or old.public_key, sealed, enabled)
            for field, value in (("host", host), ("public_key", after.public_key), ("secret_key", sealed)):
                if not value:
                    message = f"`{field}` is needed {'again when the host changes' if before else 'the first time'}."
                    raise HttpError(422, "invalid_request", message, param=field)
            return self._write(connection, member, before, after)

    def delete(self, name: str) -> JsonObject:
        member = self._find(name)
        with self._context.locked() as connection:
            return self._write(connection, member, read_tracing(connection).get(member.id), None)

    def _find(self, name: str) -> Member:
        return MemberService(self._context).find(self._context.read(), name)

    def _write(
        self, connection: Connection, member: Member, before: MemberTracing | None, after: MemberTracing | None
    ) -> JsonObject:
        write_tracing(connection, member.id, after)
        changes = differences(_audited(before), _audited(after), f"members.{member.name}.tracing.")
        self._context.audit(connection, "tracing", "update" if after else "revoke", member.name, changes=changes)
        return _view(after)


def _check_host(url: str, allowed: Sequence[str]) -> None:
    """Only so that a mistake shows at once. Each connection is checked again."""
    host = urlsplit(url).hostname or ""
    try:
        SsrfGuard(allowed).look_up(host)
    except PrivateAddress as refusal:
        message = f"{refusal} An admin can add it to `allow_hosts` under [tracing]."
        raise HttpError(422, "private_address", message, param="host") from None
    except (OSError, UnicodeError):
        raise HttpError(422, "unknown_host", f"The server cannot find the host `{host}`.", param="host") from None


def _view(chosen: MemberTracing | None) -> JsonObject:
    if chosen is None:
        return {"enabled": False, "host": None, "public_key": None, "has_secret_key": False}
    return {"enabled": chosen.enabled, "host": chosen.host, "public_key": chosen.public_key, "has_secret_key": True}


def _audited(chosen: MemberTracing | None) -> dict[str, object]:
    shown = {name: value for name, value in _view(chosen).items() if name != "has_secret_key"}
    return shown | {"secret_key": Redacted(chosen.sealed_secret_key) if chosen else None}
