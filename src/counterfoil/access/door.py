"""Finds out who is calling."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from counterfoil.access.grants import KeyGrant, LoginGrant
from counterfoil.access.keyring import Keyring
from counterfoil.access.lockout import Lockout
from counterfoil.access.refusals import Refusals
from counterfoil.access.secrets import hash_of
from counterfoil.clock import iso, now_us
from counterfoil.config.types import SecuritySettings
from counterfoil.errors import HttpError, Rejection
from counterfoil.gateway.visit import Visit
from counterfoil.records.record import Caller

Result = TypeVar("Result")

_BAD_KEY_DELAY_SECONDS = 0.1
_LOGIN_COUNT_SECONDS = 60


class Door:
    def __init__(self, settings: SecuritySettings, keyring: Keyring, refusals: Refusals) -> None:
        self._keyring = keyring
        self._refusals = refusals
        self._bad_keys = Lockout(settings.max_bad_keys, settings.lockout_seconds, settings.lockout_seconds)
        self._bad_logins = Lockout(settings.max_bad_logins, _LOGIN_COUNT_SECONDS, settings.lockout_seconds)
        self._checking_password = asyncio.Lock()

    async def identify(self, visit: Visit) -> Caller:
        if not (credentials := visit.credentials()):
            message = "Send a Counterfoil key as `Authorization: Bearer`, `x-api-key` or `x-counterfoil-key`."
            raise HttpError(401, "missing_api_key", message)
        if caller := self._known(visit, credentials):
            return caller
        self._check_lockout(visit)
        await self._keyring.catch_up()  # another node may have made the key a moment ago
        if caller := self._known(visit, credentials):
            return caller
        self._check_lockout(visit)
        self._bad_keys.strike(visit.client_ip)
        await asyncio.sleep(_BAD_KEY_DELAY_SECONDS)
        message = "This is no valid Counterfoil key. A provider's own key does not work here."
        raise self._refusals.of_key(visit, Caller(), Rejection(401, "invalid_api_key", message))

    def _known(self, visit: Visit, credentials: list[str]) -> Caller | None:
        for credential in credentials:
            if grant := self._keyring.grants.by_hash.get(hash_of(credential)):
                visit.credential = credential
                if isinstance(grant, KeyGrant) and (lease := grant.lease):
                    visit.join_trial(lease.token_hash, lease.correlation_id, lease.job_id, lease.trial_id)
                if refusal := lapse_of(grant):
                    raise self._refusals.of_key(visit, grant.caller, refusal)
                return grant.caller
        return None

    def _check_lockout(self, visit: Visit) -> None:
        try:
            self._bad_keys.check(visit.client_ip)
        except Rejection as lockout:
            raise self._refusals.of_key(visit, Caller(), lockout) from None

    async def with_password(self, visit: Visit, name: str, act: Callable[[], Result]) -> Result:
        """Runs `act`, which checks this member's password and raises a `Rejection` if it is wrong."""
        # One at a time: guesses sent together are still counted, and take one core at most.
        async with self._checking_password:
            try:
                self._bad_logins.check(visit.client_ip, name)
                return await asyncio.to_thread(act)
            except Rejection as refusal:
                if refusal.status != 429:
                    self._bad_logins.strike(visit.client_ip, name)
                raise self._refusals.of_password(visit, refusal) from None


def key_disabled() -> Rejection:
    return Rejection(401, "key_disabled", "This key has been stopped.")


def lapse_of(grant: KeyGrant | LoginGrant) -> Rejection | None:
    if isinstance(grant, LoginGrant):
        has_ended = grant.expires_us <= now_us()
        return Rejection(401, "login_expired", "This login has expired. Log in again.") if has_ended else None
    if grant.lease and grant.lease.expires_us <= now_us():
        return Rejection(401, "key_expired", "This trial's key has expired.")
    if not grant.key.is_active:
        return key_disabled()
    if grant.key.expires_us is not None and grant.key.expires_us <= now_us():
        return Rejection(401, "key_expired", f"This key expired at {iso(grant.key.expires_us)}.")
    return None
