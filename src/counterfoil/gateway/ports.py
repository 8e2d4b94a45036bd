"""What the pipeline needs from the rest of the program."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

from counterfoil.config import Provider
from counterfoil.gateway.visit import Visit
from counterfoil.records.record import Caller, Record


class Admission(Protocol):
    async def identify(self, visit: Visit) -> Caller:
        """Who is calling. Raises `HttpError` to turn them away."""


@dataclass(slots=True)
class Outbound:
    """A request on its way to a provider."""

    provider: Provider
    method: str
    path: str  # after the base URL, with its query
    headers: dict[str, str]
    body: bytes
    left: bool = False  # set once the provider may have received it, and so may bill it


class Reply(Protocol):
    status: int
    headers: Sequence[tuple[bytes, bytes]]

    async def read(self) -> bytes:
        """The next piece of the body, or nothing at its end. Raises `HttpError` if it breaks off."""

    def close(self) -> None:
        """Cancels the call if its body is unread."""


class Upstream(Protocol):
    async def send(self, outbound: Outbound) -> Reply:
        """Returns when the reply's headers have come. Raises `HttpError` if they never do."""


class Sink(Protocol):
    def check_room(self) -> None:
        """Raises `HttpError` if nothing more can be recorded."""

    def begin(self, record: Record, room: int) -> None:
        """Keeps `record` in case the call never ends, and `room` bytes for its end. Raises like `check_room`."""

    def end(self, record: Record) -> None:
        """Keeps the final record. Never raises."""


class Owners(Protocol):
    def __call__(self, ids: Sequence[str], /) -> Mapping[str, Mapping[int, str]]:
        """For each id on record: the keys that were given it, each with the provider that keeps it. May block."""
