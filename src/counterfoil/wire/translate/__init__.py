"""A call in one protocol, carried by a provider that speaks another."""

from collections.abc import Sequence
from types import MappingProxyType

from counterfoil.config.types import ProtocolName
from counterfoil.errors import HttpError
from counterfoil.wire.request import ModelRequest

_CARRIERS: MappingProxyType[ProtocolName, ProtocolName] = MappingProxyType(
    {"messages": "chat", "responses": "chat", "chat": "messages"}
)


def carrier_for(client: ProtocolName, offered: Sequence[ProtocolName]) -> ProtocolName | None:
    """The provider's protocol that can carry the client's."""
    carrier = _CARRIERS.get(client)
    return carrier if carrier in offered else None


class Translation:
    body: bytes
    notes: list[str]

    def reply(self, body: bytes) -> bytes:
        raise NotImplementedError

    def error(self, status: int, body: bytes) -> bytes:
        raise NotImplementedError

    def events(self, events: bytes) -> bytes:
        raise NotImplementedError

    def end(self) -> bytes:
        raise NotImplementedError


def translate(
    request: ModelRequest, client: ProtocolName, *, model: str, max_output_tokens: int, is_openai: bool
) -> Translation:
    raise HttpError(400, "untranslatable", f"This provider does not speak the {client} protocol.")
