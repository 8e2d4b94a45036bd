"""The admission of a private gateway: one command, one key and one strict cap."""

import secrets
from collections.abc import Callable

from counterfoil.access.accounts import Accounts
from counterfoil.access.alerts import Alerts
from counterfoil.access.budgets import Budgets, Hold
from counterfoil.budget import AccountId, Budget, Cap
from counterfoil.config import Config
from counterfoil.errors import HttpError
from counterfoil.gateway.admission import Unguarded
from counterfoil.gateway.call import Call
from counterfoil.gateway.visit import Visit
from counterfoil.pricing.quote import Quote
from counterfoil.records.record import Caller


class OneRun(Unguarded):
    def __init__(self, config: Config, name: str, budget: int | None) -> None:
        # A mask keeps the two ends, which are thus the same in every run.
        self.key = f"sk-{secrets.token_hex(24)}-once"
        self._takes_logins = any(provider.auth == "client" for provider in config.providers)
        self._caps = (Cap("run", name, AccountId("command", 0), Budget(budget)),)
        accounts = Accounts(read_spend=lambda *_: [], written_until=float)
        self._budgets = Budgets(accounts, Alerts(None), config.timeouts.budget_wait_seconds)

    async def identify(self, visit: Visit) -> Caller:
        if self.key in visit.credentials():
            visit.credential = self.key
        elif not self._takes_logins:
            raise _stranger()
        return await super().identify(visit)

    def check_models(self, call: Call) -> None:
        """Other users of the machine can reach the port too. They may spend only by their own login."""
        if call.visit.credential is None and call.target and call.target.provider.auth != "client":
            raise _stranger()

    async def hold(self, call: Call, quote: Callable[[int], Quote | None]) -> Hold:
        return await self._budgets.hold(lambda: self._caps, quote)

    def remaining(self, call: Call) -> int | None:
        return self._budgets.remaining(self._caps)


def _stranger() -> HttpError:
    return HttpError(401, "invalid_api_key", "Send the key that this run has in OPENAI_API_KEY and ANTHROPIC_API_KEY.")
