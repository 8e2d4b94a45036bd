"""A call, made fit for one of its providers."""

from collections.abc import Callable
from typing import NamedTuple

from counterfoil.config import Target
from counterfoil.gateway.call import Call
from counterfoil.gateway.ports import SearchLoop
from counterfoil.profiles.models import model_profile
from counterfoil.wire.base import WireProtocol
from counterfoil.wire.registry import get_registry
from counterfoil.wire.request import ModelRequest
from counterfoil.wire.translation import TargetModel, Translation

Searches = Callable[[Call, Target], SearchLoop | None]  # None where the gateway does not search for this call


class Leg(NamedTuple):
    target: Target
    protocol: WireProtocol
    request: ModelRequest | None
    translation: Translation | None
    search: SearchLoop | None

    def take(self, call: Call) -> None:
        call.meter = self.protocol.new_meter(self.target.provider.profile)
        call.target, call.protocol, call.sent, call.translation, call.search = self


def leg_to(call: Call, target: Target, search: SearchLoop | None = None) -> Leg:
    """Raises `HttpError` if the request holds what this provider's protocol cannot carry."""
    protocol, offered = call.endpoint.protocol, target.provider.protocols
    request = search.request if search else call.asked
    if protocol.name in offered or request is None or call.is_verbatim:
        return Leg(target, protocol, request, None, search)
    model = _model_at(target, target.model or request.model or "")
    translation = get_registry().translate(request, protocol.name, offered, model)
    return Leg(target, translation.endpoint.protocol, translation.request, translation, search)


def _model_at(target: Target, name: str) -> TargetModel:
    profile = model_profile(target.price_as or name)
    return TargetModel(
        name,
        profile,
        target.max_output_tokens or profile.max_output_tokens,
        target.takes_reasoning_effort,
        target.provider.profile,
    )
