"""What the pipeline needs from the rest of the program."""

from collections.abc import Mapping, Sequence
from typing import Protocol

from counterfoil.core.budget import Charge
from counterfoil.core.errors import HttpError
from counterfoil.records.record import Record
from counterfoil.wire.request import ModelRequest


class Reservation(Protocol):
    """Money set aside for a call that is under way."""

    charge: Charge
    amount: int
    output_limit: int | None  # set if the call must ask for less than it did

    @property
    def is_capped(self) -> bool:
        """Whether any budget applies."""

    def overshoot(self, cost: int) -> int:
        """How far this cost takes the spend past a cap."""

    def book(self, cost: int | None) -> None:
        """For an attempt that another follows. It frees the money, and must still be settled."""

    def settle(self, cost: int | None) -> None:
        """Books the cost and frees the hold, once the call's record is in the sink."""


class Sink(Protocol):
    def check_room(self) -> None:
        """Raises `HttpError` if nothing more can be recorded."""

    def begin(self, record: Record, room: int) -> None:
        """Keeps `record` in case the call never ends, and `room` bytes for its end. Raises like `check_room`."""

    def end(self, record: Record) -> None:
        """Keeps the final record. Never raises."""


class OwnerLookup(Protocol):
    def __call__(self, ids: Sequence[str], /) -> Mapping[str, Mapping[int, str]]:
        """For each id on record: the keys that were given it, each with the provider that keeps it. May block."""


class SearchLoop(Protocol):
    """One call's web searches, which the gateway runs between rounds. All of it is in the client's protocol."""

    request: ModelRequest  # of the next round

    @property
    def wants_more(self) -> bool:
        """Known once a round's reply has been read."""

    def reply(self, body: bytes) -> bytes:
        """Reads a round's whole reply. Gives the answer of all rounds so far."""

    def events(self, events: bytes) -> bytes:
        """Reads whole events of a round's stream, and gives those for the client."""

    def end(self) -> bytes:
        """After the last of them."""

    async def search(self) -> bytes:
        """Runs what the model asked for, and prepares the next round. Gives events for the client, if it streams."""

    def failure(self, error: HttpError) -> bytes:
        """The event that ends the client's stream when a later round fails."""
