"""Counts bad credentials by address, and shuts out an address that sends too many.

Records those who are turned away. Each kind of refusal has its own allowance of rows, so none crowds out another.

Finds out who is calling.
"""

import asyncio
import math
import time
from collections import OrderedDict, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from ipaddress import IPv6Address
from typing import Literal, TypeVar

from counterfoil.access.audit import AuditRecordFactory
from counterfoil.access.cache import AccessCache, KeyPrincipal, LoginPrincipal
from counterfoil.access.secrets import hash_key
from counterfoil.config.types import SecuritySettings
from counterfoil.core.clock import iso, now_us
from counterfoil.core.errors import HttpError, Rejection
from counterfoil.gateway.ports import Sink
from counterfoil.gateway.recorder import build_record
from counterfoil.gateway.rejections import RejectionAggregator
from counterfoil.gateway.request_info import RequestInfo, parse_address
from counterfoil.records.privacy import LivePrivacyFilter, PrivacyFilter
from counterfoil.records.record import AuditEvent, Caller

_MAX_ADDRESSES = 10_000
_MAX_NAMES = 20


@dataclass(slots=True)
class _Failures:
    until: float
    count: int = 0
    names: set[str] = field(default_factory=set)


class Lockout:
    """`limit` strikes within `count_seconds` lock an address for `lock_seconds`."""

    def __init__(
        self, limit: int, count_seconds: float, lock_seconds: float, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._limit = limit
        self._count_seconds = count_seconds
        self._lock_seconds = lock_seconds
        self._clock = clock
        self._strikes: OrderedDict[object, _Failures] = OrderedDict()

    def check(self, address: str | None, name: str = "") -> None:
        """An office shares one address, so a name that has not failed from it still gets its try."""
        strikes = self._strikes.get(_origin(address))
        if strikes is None or strikes.count < self._limit or (seconds := strikes.until - self._clock()) <= 0:
            return
        if name in strikes.names or len(strikes.names) >= _MAX_NAMES:
            message = f"Too many bad credentials came from this address. Try again in {math.ceil(seconds)} s."
            raise Rejection(429, "too_many_auth_failures", message, headers={"retry-after": str(math.ceil(seconds))})

    def strike(self, address: str | None, name: str = "") -> None:
        origin, now = _origin(address), self._clock()
        strikes = self._strikes.pop(origin, None)
        if strikes is None or strikes.until <= now:
            strikes = _Failures(now + self._count_seconds)
        strikes.count += 1
        strikes.names.add(name)
        if strikes.count == self._limit:
            strikes.until = now + self._lock_seconds
        self._strikes[origin] = strikes
        if len(self._strikes) > _MAX_ADDRESSES:
            self._strikes.popitem(last=False)


def _origin(address: str | None) -> object:
    """One IPv6 client has a whole /64 to choose from."""
    parsed = parse_address(address)
    return parsed.packed[:8] if isinstance(parsed, IPv6Address) else parsed


_OPERATIONS_PER_WINDOW = 10


class AuthFailureLog:
    def __init__(self, privacy: LivePrivacyFilter, sink: Sink) -> None:
        self._privacy = privacy
        self._by_kind: defaultdict[str, RejectionAggregator] = defaultdict(lambda: RejectionAggregator(sink))

    def of_key(self, info: RequestInfo, caller: Caller, refusal: Rejection) -> Rejection:
        is_model_call = info.route is None
        if not (is_model_call and caller.key_id):
            return self._unrecognised("model keys" if is_model_call else "api keys", info, caller, refusal)
        record = build_record(info, caller, self._filter_for(info))
        record.status_code, record.outcome, record.error_message = refusal.status, "failure", refusal.message
        record.metadata = {"error_code": refusal.code}
        if info.path.startswith("/servers/"):
            record.log_type = "mcp"
        self._by_kind["lapsed keys"].note(record)
        return refusal

    def of_password(self, info: RequestInfo, refusal: Rejection) -> Rejection:
        """The name stays out of the row: people type their password there."""
        return self._unrecognised("passwords", info, Caller(auth_method="password"), refusal)

    def of_operation(self, info: RequestInfo, caller: Caller, error: HttpError) -> None:
        """The error's message stays out of the row, since it may quote the request."""
        event = AuditEvent("authorization" if error.status == 403 else "admin_operation", _action_of(info.method))
        message = f"The request was refused: {error.code.replace('_', ' ')}."
        record = AuditRecordFactory(self._filter_for(info), info).refused(caller, event, error, message)
        self._by_kind["operations"].note(record, _OPERATIONS_PER_WINDOW)

    def close(self) -> None:
        for rejections in self._by_kind.values():
            rejections.close()

    def _unrecognised(self, kind: str, info: RequestInfo, caller: Caller, refusal: Rejection) -> Rejection:
        event = AuditEvent("authentication", "execute")
        self._by_kind[kind].note(
            AuditRecordFactory(self._filter_for(info), info).refused(caller, event, refusal, refusal.message)
        )
        return refusal

    def _filter_for(self, info: RequestInfo) -> PrivacyFilter:
        return self._privacy.current.with_secrets(*info.credentials())


def _action_of(method: str) -> Literal["read", "update", "delete", "execute"]:
    match method:
        case "GET":
            return "read"
        case "PUT" | "PATCH":
            return "update"
        case "DELETE":
            return "delete"
    return "execute"


Result = TypeVar("Result")

_BAD_KEY_DELAY_SECONDS = 0.1
_LOGIN_COUNT_SECONDS = 60


class Authenticator:
    def __init__(self, settings: SecuritySettings, access_cache: AccessCache, refusals: AuthFailureLog) -> None:
        self._access_cache = access_cache
        self._refusals = refusals
        self._bad_keys = Lockout(settings.max_bad_keys, settings.lockout_seconds, settings.lockout_seconds)
        self._bad_logins = Lockout(settings.max_bad_logins, _LOGIN_COUNT_SECONDS, settings.lockout_seconds)
        self._checking_password = asyncio.Lock()

    async def identify(self, info: RequestInfo) -> Caller:
        if not (credentials := info.credentials()):
            message = "Send a Counterfoil key as `Authorization: Bearer`, `x-api-key` or `x-counterfoil-key`."
            raise HttpError(401, "missing_api_key", message)
        if caller := self._known(info, credentials):
            return caller
        self._check_lockout(info)
        await self._access_cache.wait_for_refresh()  # another node may have made the key a moment ago
        if caller := self._known(info, credentials):
            return caller
        self._check_lockout(info)
        self._bad_keys.strike(info.client_ip)
        await asyncio.sleep(_BAD_KEY_DELAY_SECONDS)
        message = "This is no valid Counterfoil key. A provider's own key does not work here."
        raise self._refusals.of_key(info, Caller(), Rejection(401, "invalid_api_key", message))

    def _known(self, info: RequestInfo, credentials: list[str]) -> Caller | None:
        for credential in credentials:
            if principal := self._access_cache.principals.by_hash.get(hash_key(credential)):
                info.credential = credential
                if isinstance(principal, KeyPrincipal) and (lease := principal.lease):
                    info.join_trial(lease.token_hash, lease.correlation_id, lease.job_id, lease.trial_id)
                if refusal := lapse_of(principal):
                    raise self._refusals.of_key(info, principal.caller, refusal)
                return principal.caller
        return None

    def _check_lockout(self, info: RequestInfo) -> None:
        try:
            self._bad_keys.check(info.client_ip)
        except Rejection as lockout:
            raise self._refusals.of_key(info, Caller(), lockout) from None

    async def with_password(self, info: RequestInfo, name: str, act: Callable[[], Result]) -> Result:
        """Runs `act`, which checks this member's password and raises a `Rejection` if it is wrong."""
        # One at a time: guesses sent together are still counted, and take one core at most.
        async with self._checking_password:
            try:
                self._bad_logins.check(info.client_ip, name)
                return await asyncio.to_thread(act)
            except Rejection as refusal:
                if refusal.status != 429:
                    self._bad_logins.strike(info.client_ip, name)
                raise self._refusals.of_password(info, refusal) from None


def key_disabled() -> Rejection:
    return Rejection(401, "key_disabled", "This key has been stopped.")


def lapse_of(principal: KeyPrincipal | LoginPrincipal) -> Rejection | None:
    if isinstance(principal, LoginPrincipal):
        has_ended = principal.expires_us <= now_us()
        return Rejection(401, "login_expired", "This login has expired. Log in again.") if has_ended else None
    if principal.lease and principal.lease.expires_us <= now_us():
        return Rejection(401, "key_expired", "This trial's key has expired.")
    if not principal.key.is_active:
        return key_disabled()
    if principal.key.expires_us is not None and principal.key.expires_us <= now_us():
        return Rejection(401, "key_expired", f"This key expired at {iso(principal.key.expires_us)}.")
    return None
