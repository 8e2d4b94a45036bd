"""The sidecar's admission. The call that crosses the cap is let through, so it must be the only one that can."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

from counterfoil import money
from counterfoil.budget import Charge
from counterfoil.errors import HttpError
from counterfoil.gateway.admission import Unguarded
from counterfoil.gateway.call import Call
from counterfoil.pricing.quote import UNPRICED_HOLD, Quote
from counterfoil.sidecar.tally import Tally


@dataclass
class _Pass:
    """The pipeline's hold. It is given back by `leave`, once the cost is in the tally."""

    is_capped: bool
    charge: Charge = field(default=Charge(0, ()))
    amount: int = 0
    output_limit: int | None = None

    def overshoot(self, cost: int) -> int:
        return 0

    def book(self, cost: int | None) -> None:
        """A sidecar's call has only one attempt."""

    def settle(self, cost: int | None) -> None:
        pass


class Turnstile(Unguarded):
    def __init__(self, tally: Tally, is_cap_chosen: bool) -> None:
        self._tally = tally
        self._pass = _Pass(is_capped=is_cap_chosen)
        self._worst_cases: dict[Call, int] = {}
        self._dearest: dict[str | None, int] = {}  # by model
        self._someone_left = asyncio.Event()

    def check_budget(self) -> None:
        tally = self._tally
        if tally.spent > tally.cap:
            message = (
                f"The run is over its budget: ${money.digits(tally.spent)} of ${money.digits(tally.cap)} is spent."
            )
            raise HttpError(429, "budget_exceeded", message, headers={"x-should-retry": "false"})

    async def hold(self, call: Call, quote: Callable[[int], Quote | None]) -> _Pass:
        """Waits while the calls under way could take the run over its cap."""
        self.check_budget()
        while self._tally.spent + sum(self._worst_cases.values()) > self._tally.cap:
            await self._someone_left.wait()
            self.check_budget()
        # The provider's own figure counts, and only an answer shows how that compares with the list price.
        dearest = self._dearest.get(call.model)
        listed = None if dearest is None else quote(money.MAX_AMOUNT)
        self._worst_cases[call] = max(listed.amount if listed else UNPRICED_HOLD, dearest or 0)
        return self._pass

    def leave(self, call: Call, cost: int | None) -> None:
        """`cost` is None for a call that was not answered."""
        if self._worst_cases.pop(call, None) is not None and cost is not None:
            self._dearest[call.model] = max(cost, self._dearest.get(call.model, 0))
        self._someone_left.set()
        self._someone_left = asyncio.Event()
