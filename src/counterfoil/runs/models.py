"""Which model an agent gets, and whether any provider can serve it."""

from urllib.parse import urlsplit

from msgspec.structs import replace

from counterfoil.config.types import PROTOCOL_NAMES
from counterfoil.routing.router import Router
from counterfoil.runs.spec import AgentSpec
from counterfoil.wire.translate import carrier_for

_HARBORS_PREFIXES = ("openai", "anthropic")


class Models:
    def __init__(self, router: Router) -> None:
        self.router = router

    def resolved(self, agent: AgentSpec) -> AgentSpec:
        """An agent that names no model may still call any."""
        model, providers = agent.model and self._at_the_gateway(agent.model), self.router.config.providers
        if model:
            routes = map(self.router.route_for, self.router.pool if self.router.is_virtual(model) else [model])
            providers = tuple(target.provider for route in routes if route for target in route.targets)
        native = [protocol for provider in providers for protocol in provider.protocols]
        translated = [protocol for protocol in PROTOCOL_NAMES if carrier_for(protocol, native)]
        return replace(agent, gateway_model=model, protocols=tuple(dict.fromkeys(native + translated)))

    def _at_the_gateway(self, model: str) -> str:
        """Harbor's users write `anthropic/claude-x` for what Anthropic calls `claude-x`, and OpenRouter does not."""
        vendor, _, bare = model.partition("/")
        if vendor in _HARBORS_PREFIXES and self.router.is_virtual(bare):
            return bare
        if vendor not in _HARBORS_PREFIXES or not bare or self.router.route_for(bare) is None:
            return model
        if (route := self.router.route_for(model)) is None:
            return bare
        is_openrouter = urlsplit(route.targets[0].provider.base_url).hostname == "openrouter.ai"
        return model if is_openrouter or route.pattern not in ("*", "*/*") else bare
