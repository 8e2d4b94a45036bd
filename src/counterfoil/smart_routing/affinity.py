"""Remembers each conversation's model, since another would have nothing of it in its prompt cache."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from hashlib import sha256
from typing import NamedTuple

from counterfoil.core.errors import StoreUnavailable
from counterfoil.gateway.types import Call
from counterfoil.records.record import Labels
from counterfoil.smart_routing.decision import Decision
from counterfoil.smart_routing.features import PromptFeatures, Tier, assess
from counterfoil.wire.jsontext import as_text
from counterfoil.wire.responses.request import get_conversation_id

logger = logging.getLogger(__name__)

MAX_NAMES = 20_000
_LOG_PATIENCE_SECONDS = 1

# From a key's id, its labels and the virtual model: the tier and model that the log has for that session. May block.
OnRecord = Callable[[int, Labels, str], tuple[Tier, str] | None]


class Conversation(NamedTuple):
    known_as: tuple[bytes, ...]  # the surest name first
    kept_as: bytes
    is_first_turn: bool


def conversation_of(call: Call, opening: PromptFeatures) -> Conversation:
    assert call.request is not None
    labels, previous = call.info.labels, as_text(call.request.get("previous_response_id"))
    stored = get_conversation_id(call.request)
    is_first_turn = opening.reply_digest is None and not previous
    known_as = (_name(call, "response", previous),) if previous else ()
    if labels.session_id or stored:
        # An agent's side calls, such as for a title, have no tools. They must not settle the model for its work.
        name = _name(call, "session", stored or labels.session_id, labels.agent_id, bool(opening.tools))
        return Conversation((*known_as, name), name, is_first_turn)
    name = _name(call, "opening", opening.digest, opening.tools, previous)
    if opening.reply_digest is None:
        return Conversation(known_as, name, is_first_turn)
    # Many conversations open alike. With its first reply in its name, no later one can move this one.
    own_name = _name(call, "opening", name, opening.reply_digest)
    return Conversation((*known_as, own_name, name), own_name, is_first_turn)


class SessionAffinity:
    def __init__(self, on_record: OnRecord | None, most: int = MAX_NAMES) -> None:
        self._on_record = on_record
        self._most = most
        self._decisions: OrderedDict[bytes, Decision] = OrderedDict()

    def recent(self, conversation: Conversation) -> Decision | None:
        return next(filter(None, map(self._decisions.get, conversation.known_as)), None)

    async def from_the_log(self, call: Call, mode: str, opening: PromptFeatures) -> Decision | None:
        """For a session that began before a restart, or on another node."""
        if self._on_record is None or call.info.labels.session_id is None:
            return None
        try:
            async with asyncio.timeout(_LOG_PATIENCE_SECONDS):
                found = await asyncio.to_thread(self._on_record, call.caller.key_id, call.info.labels, mode)
        except (StoreUnavailable, TimeoutError):
            logger.info("Call %s is routed afresh: the log cannot be read just now.", call.info.request_id)
            return None
        return Decision(assess(opening), *found) if found else None

    def keep(self, name: bytes, decision: Decision) -> None:
        self._decisions[name] = decision
        self._decisions.move_to_end(name)
        if len(self._decisions) > self._most:
            self._decisions.popitem(last=False)

    def keep_for_response(self, call: Call, response_id: str, decision: Decision) -> None:
        self.keep(_name(call, "response", response_id), decision)


def _name(call: Call, *parts: object) -> bytes:
    """Of one size, whatever a client sends, and never shared between keys or virtual models."""
    assert call.request is not None
    return sha256(ascii((call.caller.key_id, call.request.model, *parts)).encode()).digest()[:16]
