"""The interface between the gateway and a provider."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from counterfoil.config import Provider
from counterfoil.wire.base import WireProtocol


@dataclass(slots=True)
class ProviderRequest:
    """A request on its way to a provider."""

    provider: Provider
    protocol: WireProtocol
    method: str
    path: str  # after the base URL, with its query
    headers: dict[str, str]
    body: bytes
    request_id: str
    filter_events: Callable[[bytes], bytes] | None = None  # hides the events that the client did not ask for
    left: bool = False  # set once the provider may have received it, and so may bill it
    secrets: tuple[str, ...] = ()  # that it carries, and a reply may echo


class ProviderResponse(Protocol):
    status: int
    headers: Sequence[tuple[bytes, bytes]]

    async def read(self) -> bytes:
        """The next piece of the body, or nothing at its end. Raises `HttpError` if it breaks off."""

    def close(self) -> None:
        """Cancels the call if its body is unread."""


class Upstream(Protocol):
    async def send(self, outbound: ProviderRequest) -> ProviderResponse:
        """Returns when the reply's headers have come. Raises `HttpError` if they never do."""
