"""Keeps each conversation on one model, since another model would have none of it in its prompt cache."""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from hashlib import sha256
from typing import NamedTuple

from counterfoil.core.errors import StoreUnavailable
from counterfoil.gateway.types import Call
from counterfoil.records.record import Labels
from counterfoil.smart_routing.candidates import Decision
from counterfoil.smart_routing.features import PromptFeatures, Tier, assess
from counterfoil.wire.jsontext import as_text
from counterfoil.wire.responses.request import get_conversation_id

logger = logging.getLogger(__name__)

MAX_KEYS = 20_000
_LOG_TIMEOUT_SECONDS = 1

# Takes a key's id, labels and the virtual model, and returns the session's tier and model from the log. May block.
FindRouting = Callable[[int, Labels, str], tuple[Tier, str] | None]


class Conversation(NamedTuple):
    """The keys under which a conversation's decision is looked up and stored."""

    lookup_keys: tuple[bytes, ...]  # the most reliable first
    store_key: bytes
    is_first_turn: bool


def identify_conversation(call: Call, features: PromptFeatures) -> Conversation:
    assert call.request is not None
    labels, previous = call.info.labels, as_text(call.request.get("previous_response_id"))
    stored = get_conversation_id(call.request)
    is_first_turn = features.response_digest is None and not previous
    lookup_keys = (_affinity_key(call, "response", previous),) if previous else ()
    if labels.session_id or stored:
        # An agent's side calls, such as for a title, have no tools. They must not settle the model for its work.
        key = _affinity_key(call, "session", stored or labels.session_id, labels.agent_id, bool(features.tools))
        return Conversation((*lookup_keys, key), key, is_first_turn)
    key = _affinity_key(call, "opening", features.digest, features.tools, previous)
    if features.response_digest is None:
        return Conversation(lookup_keys, key, is_first_turn)
    # Many conversations start alike. With the first response in the key, a later one cannot reroute this one.
    own_key = _affinity_key(call, "opening", key, features.response_digest)
    return Conversation((*lookup_keys, own_key, key), own_key, is_first_turn)


class SessionAffinity:
    """Remembers the routing decisions of the most recently active conversations."""

    def __init__(self, find_routing: FindRouting | None, limit: int = MAX_KEYS) -> None:
        self._find_routing = find_routing
        self._limit = limit
        self._decisions: OrderedDict[bytes, Decision] = OrderedDict()

    def find(self, conversation: Conversation) -> Decision | None:
        return next(filter(None, map(self._decisions.get, conversation.lookup_keys)), None)

    async def find_in_log(self, call: Call, mode: str, features: PromptFeatures) -> Decision | None:
        """Find the decision for a session that began before a restart, or on another node."""
        if self._find_routing is None or call.info.labels.session_id is None:
            return None
        try:
            async with asyncio.timeout(_LOG_TIMEOUT_SECONDS):
                found = await asyncio.to_thread(self._find_routing, call.caller.key_id, call.info.labels, mode)
        except (StoreUnavailable, TimeoutError):
            logger.info("Call %s is routed as a new conversation: the log cannot be read.", call.info.request_id)
            return None
        return Decision(assess(features), *found) if found else None

    def remember(self, key: bytes, decision: Decision) -> None:
        self._decisions[key] = decision
        self._decisions.move_to_end(key)
        if len(self._decisions) > self._limit:
            self._decisions.popitem(last=False)

    def remember_response(self, call: Call, response_id: str, decision: Decision) -> None:
        self.remember(_affinity_key(call, "response", response_id), decision)


def _affinity_key(call: Call, *parts: object) -> bytes:
    """Hash the parts to a fixed size, separately for each API key and virtual model."""
    assert call.request is not None
    return sha256(ascii((call.caller.key_id, call.request.model, *parts)).encode()).digest()[:16]
