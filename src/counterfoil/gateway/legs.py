"""A call, made fit for one of its providers."""

from collections.abc import Callable
from typing import NamedTuple

from counterfoil.config import Target
from counterfoil.gateway.call import Call
from counterfoil.gateway.ports import Searching
from counterfoil.pricing import model_limits
from counterfoil.wire.protocols import CHAT, MESSAGES, Protocol
from counterfoil.wire.request import ModelRequest, read_json_request
from counterfoil.wire.translate import Translation, carrier_for, translate

Searches = Callable[[Call, Target], Searching | None]  # None where the gateway does not search for this call


class Leg(NamedTuple):
    target: Target
    protocol: Protocol
    request: ModelRequest | None
    translation: Translation | None
    search: Searching | None

    def take(self, call: Call) -> None:
        if self.protocol is not call.protocol:
            call.meter = self.protocol.new_meter()
        call.target, call.protocol, call.sent, call.translation, call.search = self


def leg_to(call: Call, target: Target, search: Searching | None = None) -> Leg:
    """Raises `HttpError` if the request holds what this provider's protocol cannot carry."""
    protocol, offered = call.endpoint.protocol, target.provider.protocols
    request = search.request if search else call.asked
    if protocol.name in offered or request is None:
        return Leg(target, protocol, request, None, search)
    model = target.model or request.model or ""
    most = target.max_output_tokens or model_limits.max_output(model) or model_limits.WIDELY_TAKEN_LIMIT
    translation = translate(
        request, protocol.name, model=model, max_output_tokens=most, is_openai=model_limits.is_openai(model)
    )
    carrier = CHAT if carrier_for(protocol.name, offered) == CHAT.name else MESSAGES
    return Leg(target, carrier, read_json_request(translation.body), translation, search)
