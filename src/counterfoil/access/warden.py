"""The pipeline's admission. Each question is answered from the grants as they are at that moment."""

from collections.abc import Callable, Sequence
from typing import Protocol

from counterfoil.access.budgets import Budgets, Hold
from counterfoil.access.door import Door, key_disabled, lapse_of
from counterfoil.access.grants import KeyGrant
from counterfoil.access.keyring import Keyring
from counterfoil.access.model_rule import ModelRule
from counterfoil.access.rates import Rates
from counterfoil.access.secrets import hash_of
from counterfoil.budget import RUN_PREFIX, AccountId, Budget, Cap
from counterfoil.errors import Rejection
from counterfoil.gateway.call import Call
from counterfoil.gateway.visit import Visit
from counterfoil.pricing.quote import Quote
from counterfoil.records.gate import LiveGate
from counterfoil.records.record import Caller


class Visitor(Protocol):
    """A model call, or an operation on an MCP server."""

    visit: Visit
    caller: Caller


class Warden:
    def __init__(
        self, door: Door, keyring: Keyring, models: ModelRule, budgets: Budgets, rates: Rates, gate: LiveGate
    ) -> None:
        self.identify = door.identify
        self._keyring = keyring
        self._models = models
        self._budgets = budgets
        self._gate = gate
        self._rates = rates

    async def admit(self, call: Visitor) -> None:
        self.check_open(call)
        key = self._grant(call).key
        if key.rate_limit_rpm is not None:
            await self._rates.admit(key.id, key.rate_limit_rpm)

    def check_open(self, call: Visitor) -> None:
        if not call.caller.key_id:
            raise Rejection(403, "permission_denied", "A login cannot call models or tools. Make a key for that.")
        grant, labels, stopped = self._grant(call), call.visit.labels, self._keyring.grants.stopped_runs
        if grant.caller.role == "auditor":
            raise Rejection(
                403, "permission_denied", "An auditor's key reads records, and cannot call models or tools."
            )
        if not grant.key.is_active:
            raise key_disabled()
        if labels.correlation_id in stopped or labels.session_id in stopped:
            raise Rejection(403, "run_stopped", "An admin has stopped this run.")

    def may_use(self, call: Call, model: str) -> bool:
        allowed = self._grant(call).key.allowed_models
        return allowed is None or self._models.allows(allowed, model)

    def check_models(self, call: Call) -> None:
        allowed = self._grant(call).key.allowed_models
        if allowed is not None and call.asked is not None:
            self._models.check(allowed, call.asked)

    def may_use_server(self, caller: Caller, name: str) -> bool:
        grant = self._keyring.grants.by_key_id.get(caller.key_id)
        allowed = grant.key.allowed_mcp_servers if grant else []
        return allowed is None or name in allowed

    def check_server(self, call: Visitor, name: str) -> None:
        """An MCP stream may stay open for days, so this also sees whether the key has expired since."""
        self.check_open(call)
        if refusal := lapse_of(self._grant(call)):
            raise refusal
        if not self.may_use_server(call.caller, name):
            raise Rejection(403, "mcp_server_not_allowed", "This server is not in the key's allowed_mcp_servers.")

    async def check_budget(self, call: Visitor) -> None:
        await self._budgets.check_left(self._caps(self._grant(call), call))

    async def hold(self, call: Call, quote: Callable[[int], Quote | None]) -> Hold | None:
        if call.is_notional:
            return None  # the caller's own subscription pays
        return await self._budgets.hold(lambda: self._caps(self._grant(call), call), quote)

    def remaining(self, call: Call) -> int | None:
        grant = self._find_grant(call)
        return self._budgets.remaining(self._caps(grant, call)) if grant else None

    async def left(self, call: Call) -> int | None:
        await self._budgets.load(self._caps(self._grant(call), call))
        return self.remaining(call)

    def _grant(self, call: Visitor) -> KeyGrant:
        if (grant := self._find_grant(call)) is None:
            raise Rejection(401, "key_revoked", "This key has been revoked.")
        return grant

    def _find_grant(self, call: Visitor) -> KeyGrant | None:
        grants, lease = self._keyring.grants, call.visit.lease
        return grants.by_lease.get(lease) if lease else grants.by_key_id.get(call.caller.key_id)

    def _caps(self, grant: KeyGrant, call: Visitor) -> Sequence[Cap]:
        key, run_id = grant.key, call.visit.run_id
        if key.run_budget is None:
            return grant.caps
        # Spend is kept for good, so it must not keep what a client wrote.
        account = AccountId(f"{RUN_PREFIX}{key.id}:{hash_of(run_id)[:32]}", key.budget_reset_us)
        name = self._gate.current.knowing(call.visit.credential).text(run_id)
        return Cap("run", name, account, Budget(key.run_budget, mode=key.budget_mode)), *grant.caps
