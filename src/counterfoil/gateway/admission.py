"""What the pipeline asks of whoever decides who may call. Each refusal is an `HttpError`."""

from collections.abc import Callable
from typing import Protocol

from counterfoil.gateway.call import Call
from counterfoil.gateway.ports import Reservation
from counterfoil.gateway.visit import RequestInfo
from counterfoil.pricing.cost import CostBound
from counterfoil.records.record import Caller


class Admission(Protocol):
    async def identify(self, info: RequestInfo) -> Caller:
        """Who is calling."""

    async def admit(self, call: Call) -> None:
        """Applies the limits that need no body."""

    def check_open(self, call: Call) -> None:
        """Refuses a call whose key or run has been stopped since it was admitted."""

    def may_use(self, call: Call, model: str) -> bool:
        """Whether the caller may ask for a model by this name."""

    def check_models(self, call: Call) -> None:
        """Refuses a routed call that could reach a model which its key may not use."""

    async def hold(self, call: Call, quote: Callable[[int], CostBound | None]) -> Reservation | None:
        """Sets the call's worst case aside. Under a cap it asks for a `quote`, giving the money that is left."""

    def remaining(self, call: Call) -> int | None:
        """Of the caller's tightest budget."""

    async def left(self, call: Call) -> int | None:
        """The same, before the call has a hold. None if no cap applies."""


class AllowAll:
    """Admits everything. The admissions of a single run start from this."""

    async def identify(self, info: RequestInfo) -> Caller:
        return Caller(key_id=1, role="admin", auth_method="local")

    async def admit(self, call: Call) -> None:
        pass

    def check_open(self, call: Call) -> None:
        pass

    def may_use(self, call: Call, model: str) -> bool:
        return True

    def check_models(self, call: Call) -> None:
        pass

    async def hold(self, call: Call, quote: Callable[[int], CostBound | None]) -> Reservation | None:
        return None

    def remaining(self, call: Call) -> int | None:
        return None

    async def left(self, call: Call) -> int | None:
        return self.remaining(call)
