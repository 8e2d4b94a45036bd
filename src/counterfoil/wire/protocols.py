"""The protocols that the gateway speaks."""

from collections.abc import Callable
from dataclasses import dataclass

from counterfoil.config.types import ProtocolName
from counterfoil.wire.chat import ChatMeter
from counterfoil.wire.embeddings import EmbeddingsMeter
from counterfoil.wire.images import ImagesMeter
from counterfoil.wire.messages import MessagesMeter
from counterfoil.wire.meter import Meter
from counterfoil.wire.rebuild.base import Rebuilder
from counterfoil.wire.rebuild.chat import ChatRebuilder
from counterfoil.wire.rebuild.images import ImagesRebuilder
from counterfoil.wire.rebuild.messages import MessagesRebuilder
from counterfoil.wire.rebuild.responses import ResponsesRebuilder
from counterfoil.wire.responses import ResponsesMeter


@dataclass(frozen=True, slots=True)
class Protocol:
    name: ProtocolName
    new_meter: Callable[[], Meter]
    new_rebuilder: Callable[[], Rebuilder]


CHAT = Protocol("chat", ChatMeter, ChatRebuilder)
RESPONSES = Protocol("responses", ResponsesMeter, ResponsesRebuilder)
MESSAGES = Protocol("messages", MessagesMeter, MessagesRebuilder)
EMBEDDINGS = Protocol("embeddings", EmbeddingsMeter, ChatRebuilder)
IMAGES = Protocol("images", ImagesMeter, ImagesRebuilder)


def protocol_at(path: str) -> Protocol:
    return next((each for each in (RESPONSES, MESSAGES, EMBEDDINGS, IMAGES) if f"/{each.name}" in path), CHAT)
