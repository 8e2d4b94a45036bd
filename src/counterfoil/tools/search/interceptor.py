"""Decides which calls the gateway searches for."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from counterfoil.config import Target
from counterfoil.config.web_search import WebSearch
from counterfoil.gateway.call import Call
from counterfoil.gateway.ports import Searching, Sink
from counterfoil.records.gate import LiveGate
from counterfoil.tools.search.backends import Backends
from counterfoil.tools.search.rounds import Retold, Rounds
from counterfoil.tools.search.rows import Row
from counterfoil.wire.request import nested_too_deeply
from counterfoil.wire.search.dialects import DIALECTS


@dataclass(frozen=True)
class Interceptor:
    settings: Callable[[], WebSearch]
    backends: Backends
    gate: LiveGate
    sink: Sink

    def __call__(self, call: Call, target: Target) -> Searching | None:
        """A call keeps the settings that it began with."""
        settings, asked, protocol = self.settings(), call.asked, call.endpoint.protocol.name
        if not settings.enabled or asked is None:
            return None
        is_translated = protocol not in target.provider.protocols
        new_dialogue, new_splice = DIALECTS[protocol]
        if (target.provider.searches_itself and not is_translated) or not new_dialogue.may_concern(asked):
            return None
        try:
            dialogue = new_dialogue(asked)
            request = dialogue.first()
        except RecursionError:
            raise nested_too_deeply() from None
        if request is None or dialogue.wish is None:
            return Retold(request) if request else None
        splice = new_splice(asked, dialogue.function, call.visit.request_id)
        open_row = partial(Row, self.gate, self.sink, call, settings.provider)
        return Rounds(request, dialogue.wish, dialogue, splice, settings, self.backends, open_row)
