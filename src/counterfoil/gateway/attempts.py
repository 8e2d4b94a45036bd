"""Gets a call its answer: attempt after attempt while they fail, and round after round while the model searches."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from counterfoil.config import Target, Timeouts
from counterfoil.config.runtime import Resilience, RuntimeSettings
from counterfoil.core.errors import HttpError
from counterfoil.gateway import headers, relay, reshaping
from counterfoil.gateway.admission import Admission
from counterfoil.gateway.breakers import Breakers
from counterfoil.gateway.call import Call
from counterfoil.gateway.client import ClientConnection
from counterfoil.gateway.failures import failure_of
from counterfoil.gateway.itinerary import Itinerary
from counterfoil.gateway.legs import Leg, Searches
from counterfoil.gateway.outbound import address
from counterfoil.gateway.ports import SearchLoop
from counterfoil.gateway.quoter import CostEstimator
from counterfoil.gateway.recorder import Recorder
from counterfoil.gateway.stored import StoredObjects
from counterfoil.gateway.watch import Watchdog
from counterfoil.upstream.base import Upstream
from counterfoil.wire.responses import CREATE_RESPONSE

Finish = Callable[[Call], Awaitable[None]]

_ONCE = Resilience(max_retries=0, breaker_failures=0)


@dataclass(frozen=True)
class Attempts:
    admission: Admission
    upstream: Upstream
    estimator: CostEstimator
    recorder: Recorder
    stored: StoredObjects
    timeouts: Timeouts
    runtime_settings: Callable[[], RuntimeSettings]
    searches: Searches | None
    finish: Finish
    breakers: Breakers = field(default_factory=Breakers)
    under_way: dict[Call, Watchdog] = field(default_factory=dict)

    async def answer(self, client: ClientConnection, call: Call) -> bytes:
        """Returns what is left of a stream after its last event."""
        settings, searches = (_ONCE, None) if call.is_verbatim else (self.runtime_settings().resilience, self.searches)
        itinerary, pause = Itinerary(call, settings, self.breakers, searches, self._lacks_a_price), 0.0
        itinerary.first().take(call)
        while True:
            rest, error = b"", None
            try:
                rest = await self._attempt(client, call, pause)
            except HttpError as raised:
                if not raised.code.startswith("provider_"):
                    raise  # it is the client's doing, or ours
                if not (call.search and call.search.wants_more):  # or else only the connection broke, after a round
                    error = raised
            assert call.target is not None
            failure = failure_of(call, error)
            if not call.is_verbatim:
                self.breakers.note(call.target.provider, failure, settings)
            if failure is None and call.search and call.search.wants_more:
                await self._search(client, call, call.search, rest)
                leg, pause = itinerary.next_round(), 0
            elif failure and not client.has_head and (step := itinerary.after(failure)):
                leg, pause = step
            elif error:
                raise error
            elif call.shown and call.tap is None:
                raise reshaping.lost_round(call.provider_status or 200)
            else:
                return rest
            self._move_on(call, leg)

    def tell_budget(self, call: Call) -> None:
        call.info.budget_headers = headers.about_budget(self.admission.remaining(call), call.lowered_limit)

    async def _attempt(self, client: ClientConnection, call: Call, pause: float) -> bytes:
        self.admission.check_open(call)  # its body may have been slow to come
        self.admission.check_models(call)
        with Watchdog(client, call, self.timeouts) as watch:
            self.under_way[call] = watch
            try:
                if pause:
                    watch.heard_at += pause
                    await asyncio.sleep(pause)
                if call.endpoint.billed:
                    call.hold = await self.admission.hold(call, partial(self.estimator.quote, call))
                return await self._exchange(client, call, watch)
            finally:
                del self.under_way[call]

    async def _exchange(self, client: ClientConnection, call: Call, watch: Watchdog) -> bytes:
        outbound = address(call)
        self.recorder.begin(call)
        if call.endpoint is CREATE_RESPONSE and call.translation is None:
            self.stored.expect(call)
        watch.heard_at = time.monotonic()
        reply = await self.upstream.send(outbound)
        try:
            if not relay.take_head(call, reply):
                await relay.take_body(call, reply, watch)
                return b""
            self.tell_budget(call)
            return await relay.relay_stream(call, reply, client, watch, self.finish)
        finally:
            reply.close()

    async def _search(self, client: ClientConnection, call: Call, search: SearchLoop, rest: bytes) -> None:
        with Watchdog(client, call, self.timeouts) as watch:
            self.under_way[call] = watch
            try:
                if call.shown:
                    await client.write(rest)
                if (events := await search.search()) and call.shown:
                    call.shown.feed(events)
                    await client.write(events)
            finally:
                del self.under_way[call]

    def _lacks_a_price(self, call: Call, target: Target) -> bool:
        is_capped = call.endpoint.billed and self.admission.remaining(call) is not None
        return is_capped and not self.estimator.can_price(target, call.model or "")

    def _move_on(self, call: Call, leg: Leg) -> None:
        self.recorder.close_attempt(call)
        call.forget_attempt()
        leg.take(call)
