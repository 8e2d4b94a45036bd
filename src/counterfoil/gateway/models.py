"""GET /v1/models: the names in the config file, and what providers offer under its globs."""

import asyncio
import time
from collections.abc import Callable
from weakref import WeakKeyDictionary

from counterfoil.config import Provider, Target
from counterfoil.config.smart_routing import MODES
from counterfoil.core.errors import HttpError
from counterfoil.gateway.call import Call
from counterfoil.gateway.errands import errand, fetch
from counterfoil.gateway.recorder import Recorder
from counterfoil.routing.router import Router
from counterfoil.upstream.base import Upstream
from counterfoil.wire import jsontext
from counterfoil.wire.base import Endpoint
from counterfoil.wire.chat import CHAT
from counterfoil.wire.jsontext import JsonObject, as_objects, as_text
from counterfoil.wire.messages import MESSAGES

_PATIENCE_SECONDS = 2.5  # Claude Code waits for 3
_KEEP_SECONDS = 300
_KEEP_FAILURE_SECONDS = 10


class ModelList:
    def __init__(self, router: Router, upstream: Upstream, recorder: Recorder) -> None:
        self._router = router
        self._upstream = upstream
        self._recorder = recorder
        self._offers: WeakKeyDictionary[Provider, tuple[float, list[JsonObject]]] = WeakKeyDictionary()
        self._refreshing = asyncio.Lock()

    async def answer(self, call: Call, may_use: Callable[[Call, str], bool]) -> bytes:
        models = {name: entry for name, entry in (await self._models(call)).items() if may_use(call, name)}
        name = call.info.path.removeprefix("/v1/models").removeprefix("/")
        if name in models:
            return jsontext.dumps(models[name])
        if name:
            raise HttpError(404, "model_not_found", "No model of that name is listed on this gateway.", param="model")
        # One shape serves all: OpenAI's, Anthropic's paging fields, and the list that Codex looks for.
        paging = {"has_more": False, "first_id": min(models, default=None), "last_id": max(models, default=None)}
        return jsontext.dumps({"object": "list", "data": list(models.values()), "models": [], **paging})

    async def _models(self, call: Call) -> dict[str, JsonObject]:
        routes = self._router.routes
        models = {
            route.pattern: _entry(route.pattern, route.targets[0].provider.name, {})
            for route in routes
            if not route.is_glob
        }
        providers = list(
            dict.fromkeys(target.provider for route in routes if route.is_glob for target in route.targets)
        )
        async with self._refreshing:
            await asyncio.gather(*(self._refresh(call, provider, place) for place, provider in enumerate(providers)))
        for provider in providers:
            for offer in self._offers[provider][1]:
                name = as_text(offer.get("id"))
                route = self._router.route_for(name) if name else None
                if route and any(target.provider is provider for target in route.targets):
                    models.setdefault(name, _entry(name, provider.name, offer))
        if self._router.pool:
            models |= {mode: _entry(mode, "counterfoil", {}) for mode in MODES if self._router.is_virtual(mode)}
        return dict(sorted(models.items()))

    async def _refresh(self, parent: Call, provider: Provider, place: int) -> None:
        if provider in self._offers and time.monotonic() < self._offers[provider][0]:
            return
        anthropic = provider.protocols[0] == MESSAGES.name
        endpoint = Endpoint(MESSAGES if anthropic else CHAT, "/v1/models", ("GET",), billed=False)
        query = "limit=1000" if anthropic else ""
        call = errand(parent, f"models-{place + 1}", endpoint, Target(provider), "/v1/models", query)
        if call.outbound:
            call.outbound.headers = {**endpoint.protocol.required_headers, **call.outbound.headers}
        self._recorder.begin(call)
        try:
            await fetch(call, self._upstream, _PATIENCE_SECONDS)
        except HttpError as error:
            record = self._recorder.end(call, error)
        else:
            record = self._recorder.end(call, None)
        if record.outcome == "success" and call.reply_body:
            offers = as_objects(jsontext.load_object(call.reply_body).get("data"))
            self._offers[provider] = time.monotonic() + _KEEP_SECONDS, offers
        else:
            _, offers = self._offers.get(provider, (0, []))
            self._offers[provider] = time.monotonic() + _KEEP_FAILURE_SECONDS, offers


def _entry(name: str, owner: str, offer: JsonObject) -> JsonObject:
    for_openai = {"id": name, "object": "model", "created": 0, "owned_by": owner}
    for_anthropic = {"type": "model", "display_name": name, "created_at": "1970-01-01T00:00:00Z"}
    return for_openai | for_anthropic | offer
