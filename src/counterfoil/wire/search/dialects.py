"""The two halves of web search in each protocol."""

from collections.abc import Mapping
from types import MappingProxyType

from counterfoil.config.types import ProtocolName
from counterfoil.wire.search.chat_dialogue import ChatDialogue
from counterfoil.wire.search.chat_splice import ChatSplice
from counterfoil.wire.search.dialogue import Dialogue
from counterfoil.wire.search.messages_dialogue import MessagesDialogue
from counterfoil.wire.search.messages_splice import MessagesSplice
from counterfoil.wire.search.responses_dialogue import ResponsesDialogue
from counterfoil.wire.search.responses_splice import ResponsesSplice
from counterfoil.wire.search.splice import Splice

DIALECTS: Mapping[ProtocolName, tuple[type[Dialogue], type[Splice]]] = MappingProxyType(
    {
        "chat": (ChatDialogue, ChatSplice),
        "messages": (MessagesDialogue, MessagesSplice),
        "responses": (ResponsesDialogue, ResponsesSplice),
    }
)
