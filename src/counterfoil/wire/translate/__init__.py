"""A call in one protocol, carried by a provider that speaks another."""

from collections.abc import Sequence
from types import MappingProxyType

from counterfoil.config.types import ProtocolName
from counterfoil.wire import jsontext
from counterfoil.wire.protocols import CHAT, MESSAGES, RESPONSES
from counterfoil.wire.request import ModelRequest, nested_too_deeply
from counterfoil.wire.translate.notes import Notes
from counterfoil.wire.translate.replies.base import Reader, Writer
from counterfoil.wire.translate.replies.from_chat import ChatReader
from counterfoil.wire.translate.replies.messages_to_chat import MessagesReader
from counterfoil.wire.translate.replies.to_messages import MessagesWriter
from counterfoil.wire.translate.replies.to_responses import ResponsesWriter
from counterfoil.wire.translate.requests import chat_to_messages, messages_to_chat, responses_to_chat
from counterfoil.wire.translate.requests.chat_body import ChatBody
from counterfoil.wire.translate.requests.fields import Fields
from counterfoil.wire.translate.target import Target
from counterfoil.wire.translate.translation import Translation

__all__ = ["Target", "Translation", "carrier_for", "translate"]

_CARRIERS: MappingProxyType[ProtocolName, ProtocolName] = MappingProxyType(
    {"messages": "chat", "responses": "chat", "chat": "messages"}
)
_CLIENTS = MappingProxyType({protocol.name: protocol for protocol in (CHAT, MESSAGES, RESPONSES)})


def carrier_for(client: ProtocolName, offered: Sequence[ProtocolName]) -> ProtocolName | None:
    """The provider's protocol that can carry the client's."""
    carrier = _CARRIERS.get(client)
    return carrier if carrier in offered else None


def translate(request: ModelRequest, client: ProtocolName, target: Target) -> Translation:
    """Raises a 400 that names what is malformed or cannot be carried."""
    fields = Fields({name: request.get(name) for name in request.members}, Notes())
    fields.ignore("model")
    try:
        body, reader = _prepare(fields, client, target)
        fields.note_unread()
        return Translation(jsontext.dumps(body), fields.notes, _CLIENTS[client], reader)
    except RecursionError:
        raise nested_too_deeply() from None


def _prepare(request: Fields, client: ProtocolName, target: Target) -> tuple[jsontext.JsonObject, Reader]:
    if client == "chat":
        wants_usage = bool(request.child("stream_options").flag("include_usage"))
        reader = MessagesReader(target.model, request.notes, wants_usage=wants_usage)
        return chat_to_messages.body_for(request, target), reader
    chat = ChatBody(request, target)
    writer: Writer
    if client == "messages":
        messages_to_chat.fill(chat)
        writer = MessagesWriter(chat.toolbox, request.texts("stop_sequences"), request.notes)
    else:
        responses_to_chat.fill(chat)
        writer = ResponsesWriter(chat.toolbox, request.raw, request.notes)
    return chat.finished(), ChatReader(writer, target.model, request.notes)
