"""The admission of a replay that may go live."""

from collections.abc import Callable

from counterfoil.gateway.admission import Admission, Unguarded
from counterfoil.gateway.call import Call
from counterfoil.gateway.ports import Hold
from counterfoil.gateway.visit import Visit
from counterfoil.pricing.quote import Quote
from counterfoil.records.record import Caller


class OnlyLiveCalls(Unguarded):
    """A call that the recording answers costs nothing, so no limit applies to it."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission

    async def identify(self, visit: Visit) -> Caller:
        return await self._admission.identify(visit)

    def check_models(self, call: Call) -> None:
        if not call.is_verbatim:
            self._admission.check_models(call)

    async def hold(self, call: Call, quote: Callable[[int], Quote | None]) -> Hold | None:
        return None if call.is_verbatim else await self._admission.hold(call, quote)

    def remaining(self, call: Call) -> int | None:
        return None if call.is_verbatim else self._admission.remaining(call)
