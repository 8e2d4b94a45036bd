"""The way of a call: admit, route, hold, relay, record."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from counterfoil.config import Target
from counterfoil.config.tuning import Resilience, Tuning
from counterfoil.errors import HttpError, stack_trace
from counterfoil.gateway import endpoints
from counterfoil.gateway.admission import Admission
from counterfoil.gateway.attempts import Attempts
from counterfoil.gateway.background import Background
from counterfoil.gateway.call import Call
from counterfoil.gateway.client import JSON, Client
from counterfoil.gateway.intake import read_request
from counterfoil.gateway.legs import Searches
from counterfoil.gateway.models import ModelList
from counterfoil.gateway.ports import Owners, Sink, Upstream
from counterfoil.gateway.quoter import Quoter
from counterfoil.gateway.recorder import INTERRUPTED, Recorder
from counterfoil.gateway.rejections import Rejections
from counterfoil.gateway.routing import Router, missing_model
from counterfoil.gateway.smart.chooser import Chooser
from counterfoil.gateway.smart.conversations import Conversations, OnRecord
from counterfoil.gateway.smart.judge import Judge
from counterfoil.gateway.smart.pool import Pool
from counterfoil.gateway.stored import StoredObjects
from counterfoil.pricing.pricer import Pricer
from counterfoil.records.gate import LiveGate
from counterfoil.wire.protocols import CHAT, MESSAGES, RESPONSES

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class OfAServer:
    """What the gateway of a single run does without."""

    rejections: Rejections | None = None
    owners: Owners = lambda _: {}
    member_secrets: Callable[[int | None], Sequence[str]] = lambda _: ()
    tuning: Callable[[], Tuning] | None = None
    searches: Searches | None = None
    past_routing: OnRecord | None = None


class Pipeline:
    def __init__(
        self,
        router: Router,
        gate: LiveGate,
        admission: Admission,
        upstream: Upstream,
        sink: Sink,
        server: OfAServer = OfAServer(),
    ) -> None:
        config, pricer = router.config, Pricer(router.target_at)
        fixed = (
            Tuning(Resilience(max_retries=0, breaker_failures=0)) if config.is_verbatim else Tuning.of(config.pinned)
        )
        self._router = router
        self._admission = admission
        self._member_secrets = server.member_secrets
        self._quoter = Quoter(pricer, router)
        self._recorder = Recorder(gate, pricer, sink, server.rejections)
        self._stored = StoredObjects(server.owners)
        self._background = Background(upstream, self._recorder, self._stored)
        self._models = ModelList(router, upstream, self._recorder)
        self._attempts = Attempts(
            admission=admission,
            upstream=upstream,
            quoter=self._quoter,
            recorder=self._recorder,
            stored=self._stored,
            timeouts=config.timeouts,
            tuning=server.tuning or (lambda: fixed),
            searches=server.searches,
            finish=self._finish,
        )
        self.breakers = self._attempts.breakers
        self._chooser = Chooser(
            Pool(router, admission, self._quoter, self.breakers, server.searches),
            Judge(router, admission, upstream, self._quoter, self._recorder, self.breakers),
            Conversations(server.past_routing),
            gate,
        )

    async def serve(self, client: Client) -> None:
        visit = client.visit
        try:
            caller = await self._admission.identify(visit)
            call = Call.open(visit, caller, endpoints.find_endpoint(visit.method, visit.path))
            call.member_secrets = self._member_secrets(caller.member_id)
            self._recorder.check_room()
        except HttpError as refusal:
            return await client.refuse(refusal)
        return await self.carry(client, call)

    async def carry(self, client: Client, call: Call) -> None:
        """Takes a call whose caller is known to its end."""
        try:
            self._admission.admit(call)
            if call.endpoint is endpoints.LIST_MODELS:
                return await client.reply(200, [JSON], await self._models.answer(call, self._admission.may_use))
            call.targets = await self._route(client, call)
            rest = await self._attempts.answer(client, call)
            await self._finish(call)
            if call.tap is None:
                return await client.reply(call.provider_status or 200, call.reply_headers, call.reply_body)
            return await client.write(rest, more=False)
        except HttpError as known:
            error = known
        except asyncio.CancelledError:
            # Only a shutdown cancels a call, and it waits for this exit.
            error = INTERRUPTED
        except Exception as bug:  # noqa: BLE001 - whatever ends a call, it leaves a record
            logger.error("Call %s failed unexpectedly:\n%s", call.visit.request_id, stack_trace(bug))
            error = HttpError(500, "internal_error", "Counterfoil failed on this call. Its log row says where.")
            error.__cause__ = bug
        ended_well = call.is_recorded
        try:
            await self._finish(call, error)
        except asyncio.CancelledError:
            await self._finish(call, INTERRUPTED)
        if ended_well and client.has_head and error.status == 502:
            return await client.write(b"", more=False)  # only the connection broke, after the closing event
        if call.search and call.shown and (call.tap is None or call.search.wants_more) and error.status != 499:
            return await client.write(call.search.failure(error), more=False)  # a later round never began
        return await client.refuse(error)

    def cut_stopped_calls(self) -> None:
        for call, watch in self._attempts.under_way.items():
            try:
                self._admission.check_open(call)
            except HttpError as verdict:
                watch.stop(verdict)

    def close(self) -> None:
        self._background.close()

    async def _route(self, client: Client, call: Call) -> Sequence[Target]:
        endpoint = call.endpoint
        if endpoint is endpoints.STORED_RESPONSE:
            self._stored.follow_rounds(call)
            name = await self._stored.provider_of(endpoints.stored_response_id(call.visit.path), call.caller.key_id)
            if (provider := self._router.provider(name)) is None:
                raise HttpError(404, "response_not_found", f"Its provider, `{name}`, is no longer set up.")
            return (Target(provider),)
        call.request = call.asked = request = await read_request(client, call)
        if request.model is None and endpoint.needs_model:
            raise missing_model()
        if endpoint.protocol is RESPONSES:
            self._stored.follow_rounds(call)
        keepers = await self._stored.check_references(call, call.asked) if endpoint.protocol is RESPONSES else ()
        if self._router.is_virtual(request.model) and endpoint.protocol in (CHAT, MESSAGES, RESPONSES):
            await self._chooser.choose(call, keepers)
        targets = self._router.targets(call.model, endpoint.protocol.name, endpoint.is_conversation)
        if keepers:
            # No other provider would know what it refers to.
            return [target for target in targets if target.provider.name in keepers] or targets
        return targets

    async def _finish(self, call: Call, error: HttpError | None = None) -> None:
        """The one exit of every call. It runs before the client has its last byte."""
        if call.is_recorded:
            return
        if call.tap is not None:
            call.tap.catch_up()
        if call.shown is not None:
            call.shown.catch_up()
        if call.capture is not None and error is not INTERRUPTED:
            await call.capture.prepare(call.request, call.reply)
        call.is_recorded = True
        if call.endpoint is endpoints.STORED_RESPONSE:
            self._background.take_result(call)
        elif call.meter.in_background and error is not INTERRUPTED:
            self._background.follow(call)
        self._stored.claim(call)
        self._chooser.learn(call)
        self._recorder.end(call, error)
        self._quoter.learn(call)
        self._attempts.tell_budget(call)
