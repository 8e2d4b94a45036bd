"""What the pipeline needs from the rest of the program, beside an `Upstream`."""

from collections.abc import Callable
from typing import Protocol

from counterfoil.core.budget import Charge
from counterfoil.gateway.request_info import RequestInfo
from counterfoil.gateway.types import Call, PreparedAttempt
from counterfoil.pricing.cost import CostBound
from counterfoil.records.record import Caller, Record

# Takes the picodollars that are free to reserve. Returns None if only the provider can price the call.
MaxCost = Callable[[int], CostBound | None]


class Reservation(Protocol):
    """Money set aside for one attempt. Amounts are in picodollars."""

    charge: Charge
    amount: int
    output_limit: int | None  # set if the attempt must ask for fewer tokens than the client did

    @property
    def is_capped(self) -> bool:
        """Whether any budget applies."""

    def overshoot(self, cost: int) -> int:
        """Return how far this cost takes the spend past a cap."""

    def book_attempt(self, cost: int | None) -> None:
        """Count the attempt's cost and release the reservation. Follow it with `mark_recorded`."""

    def mark_recorded(self) -> None:
        """Note that the cost is now on record."""


class Sink(Protocol):
    """Where records go: the journal, a recording, or nowhere."""

    def check_room(self) -> None:
        """Raise `HttpError` if nothing more can be recorded."""

    def begin(self, record: Record, space: int, /) -> None:
        """Keep `record` in case the call never ends, and `space` bytes for the final one. Raise like `check_room`."""

    def end(self, record: Record) -> None:
        """Keep the final record. Never raises."""


class Admission:
    """Decides who may call, and how much they may spend. Each refusal is an `HttpError`.

    This base class allows everything. The server, the sidecar and `record` each have a subclass.
    """

    async def identify(self, info: RequestInfo) -> Caller:
        """Authenticate a request."""
        return Caller(key_id=1, role="admin", auth_method="local")

    async def admit(self, call: Call) -> None:
        """Apply the limits that need no body, such as the rate limit."""

    def check_open(self, call: Call) -> None:
        """Refuse a call whose key or run has been stopped since it was admitted."""

    def may_use(self, call: Call, model: str) -> bool:
        """Tell whether the caller may ask for a model by this name."""
        return True

    def check_attempt(self, call: Call, attempt: PreparedAttempt) -> None:
        """Refuse an attempt that could reach a model or provider which the caller may not use."""

    async def reserve(self, call: Call, attempt: PreparedAttempt, max_cost: MaxCost) -> Reservation | None:
        """Set the attempt's maximum cost aside, waiting for other calls if need be. Return None if it is free."""
        return None

    def remaining_budget(self, call: Call) -> int | None:
        """Return the picodollars left in the caller's tightest budget, or None if no budget applies."""
        return None

    def visible_budget(self, call: Call) -> int | None:
        """Return the same for only those budgets whose figures the caller may read."""
        return self.remaining_budget(call)

    def has_strict_budget(self, call: Call) -> bool:
        """Tell whether a budget applies that admits only calls with a known maximum cost."""
        return self.remaining_budget(call) is not None

    async def load_budgets(self, call: Call) -> None:
        """Make `remaining_budget` exact for a call that has no reservation yet."""
