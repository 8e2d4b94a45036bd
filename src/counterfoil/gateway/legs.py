"""A call, made fit for one of its providers."""

from collections.abc import Callable
from typing import NamedTuple

from counterfoil.config import Target
from counterfoil.gateway.call import Call
from counterfoil.gateway.ports import SearchLoop
from counterfoil.profiles.models import model_profile
from counterfoil.wire.protocols import CHAT, MESSAGES, Protocol
from counterfoil.wire.request import ModelRequest, read_json_request
from counterfoil.wire.translate import Target as TargetModel
from counterfoil.wire.translate import Translation, carrier_for, translate

Searches = Callable[[Call, Target], SearchLoop | None]  # None where the gateway does not search for this call


class Leg(NamedTuple):
    target: Target
    protocol: Protocol
    request: ModelRequest | None
    translation: Translation | None
    search: SearchLoop | None

    def take(self, call: Call) -> None:
        if self.protocol is not call.protocol:
            call.meter = self.protocol.new_meter()
        call.target, call.protocol, call.sent, call.translation, call.search = self


def leg_to(call: Call, target: Target, search: SearchLoop | None = None) -> Leg:
    """Raises `HttpError` if the request holds what this provider's protocol cannot carry."""
    protocol, offered = call.endpoint.protocol, target.provider.protocols
    request = search.request if search else call.asked
    if protocol.name in offered or request is None or call.is_verbatim:
        return Leg(target, protocol, request, None, search)
    translation = translate(request, protocol.name, _model_at(target, target.model or request.model or ""))
    carrier = CHAT if carrier_for(protocol.name, offered) == CHAT.name else MESSAGES
    return Leg(target, carrier, read_json_request(translation.body), translation, search)


def _model_at(target: Target, name: str) -> TargetModel:
    profile = model_profile(target.price_as or name)
    return TargetModel(
        name, profile, target.max_output_tokens or profile.max_output_tokens, target.takes_reasoning_effort
    )
