"""The way of a call: admit, route, hold, relay, record."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from counterfoil.config import Target
from counterfoil.core.errors import HttpError
from counterfoil.gateway import reshaping
from counterfoil.gateway.admission import Admission
from counterfoil.gateway.attempts import Attempts
from counterfoil.gateway.background import BackgroundPoller
from counterfoil.gateway.call import Call
from counterfoil.gateway.client import JSON, ClientConnection
from counterfoil.gateway.intake import read_request
from counterfoil.gateway.legs import Searches
from counterfoil.gateway.models import ModelList
from counterfoil.gateway.ports import OwnerLookup, Sink
from counterfoil.gateway.quoter import CostEstimator
from counterfoil.gateway.recorder import INTERRUPTED, Recorder, internal_error
from counterfoil.gateway.rejections import RejectionAggregator
from counterfoil.gateway.stored import StoredObjects
from counterfoil.pricing.pricer import Pricer
from counterfoil.records.privacy import LivePrivacyFilter
from counterfoil.routing.router import Router, missing_model
from counterfoil.smart_routing.chooser import SmartRouter
from counterfoil.smart_routing.conversations import OnRecord, SessionAffinity
from counterfoil.smart_routing.judge import Judge
from counterfoil.smart_routing.pool import CandidatePool
from counterfoil.upstream.base import Upstream
from counterfoil.wire.registry import get_registry
from counterfoil.wire.responses import RESPONSES
from counterfoil.wire.responses.request import stored_response_id


@dataclass(frozen=True)
class PipelineOptions:
    """What only some gateways have."""

    rejections: RejectionAggregator | None = None
    owners: OwnerLookup = lambda _: {}
    member_secrets: Callable[[int | None], Sequence[str]] = lambda _: ()
    searches: Searches | None = None
    past_routing: OnRecord | None = None
    recorded_at: Callable[[Call], Target | None] | None = None  # in a replay, for a call that has its answer
    record_lag_seconds: float = 0  # of other nodes


class Pipeline:
    def __init__(
        self,
        router: Router,
        privacy: LivePrivacyFilter,
        admission: Admission,
        upstream: Upstream,
        sink: Sink,
        extras: PipelineOptions = PipelineOptions(),
    ) -> None:
        config, pricer = router.config, Pricer(router.target_at)
        self._router = router
        self._admission = admission
        self._member_secrets = extras.member_secrets
        self._recorded_at = extras.recorded_at
        self._estimator = CostEstimator(pricer, router)
        self._recorder = Recorder(privacy, pricer, sink, extras.rejections)
        self._stored = StoredObjects(extras.owners, extras.record_lag_seconds)
        self._background = BackgroundPoller(upstream, self._recorder, self._stored)
        self._models = ModelList(router, upstream, self._recorder)
        self._attempts = Attempts(
            admission=admission,
            upstream=upstream,
            estimator=self._estimator,
            recorder=self._recorder,
            stored=self._stored,
            timeouts=config.timeouts,
            runtime_settings=router.runtime_settings,
            searches=extras.searches,
            finish=self._finish,
        )
        self.breakers = self._attempts.breakers
        self._chooser = SmartRouter(
            CandidatePool(router, admission, self._estimator, self.breakers, extras.searches),
            Judge(router, admission, upstream, self._estimator, self._recorder, self.breakers),
            SessionAffinity(extras.past_routing),
            privacy,
        )

    async def serve(self, client: ClientConnection) -> None:
        info = client.info
        try:
            caller = await self._admission.identify(info)
            call = Call.open(info, caller, get_registry().match(info.method, info.path))
            call.member_secrets = self._member_secrets(caller.member_id)
            self._recorder.check_room()
        except HttpError as refusal:
            return await client.refuse(refusal)
        return await self.carry(client, call)

    async def carry(self, client: ClientConnection, call: Call) -> None:
        """Takes a call whose caller is known to its end."""
        try:
            await self._admission.admit(call)
            if call.endpoint.lists_models:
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
            error = internal_error(call.info, bug)
        ended_well, last_event = call.is_recorded, reshaping.failure_between_rounds(call, error)
        try:
            await self._finish(call, error)
        except asyncio.CancelledError:
            await self._finish(call, INTERRUPTED)
        if ended_well and client.has_head and error.status == 502:
            return await client.write(b"", more=False)  # only the connection broke, after the closing event
        if last_event:
            return await client.write(last_event, more=False)
        return await client.refuse(error)

    def cut_stopped_calls(self) -> None:
        for call, watch in self._attempts.under_way.items():
            try:
                self._admission.check_open(call)
            except HttpError as verdict:
                watch.stop(verdict)

    def close(self) -> None:
        self._background.close()

    async def _route(self, client: ClientConnection, call: Call) -> Sequence[Target]:
        endpoint = call.endpoint
        request = None if endpoint.is_stored_response else await read_request(client, call)
        call.request = call.asked = request
        if self._recorded_at and (target := self._recorded_at(call)):
            call.is_verbatim = True  # a recording holds what the client got
            return (target,)
        if request is None:
            self._stored.follow_rounds(call)
            name = await self._stored.provider_of(stored_response_id(call.info.path), call.caller.key_id)
            if (provider := self._router.provider(name)) is None:
                raise HttpError(404, "response_not_found", f"Its provider, `{name}`, is no longer set up.")
            return (Target(provider),)
        if request.model is None and endpoint.needs_model:
            raise missing_model()
        if endpoint.protocol is RESPONSES:
            self._stored.follow_rounds(call)
        keepers = (
            await self._stored.check_references(call, call.asked or request) if endpoint.protocol is RESPONSES else ()
        )
        if self._router.is_virtual(request.model) and endpoint.protocol.has_conversations:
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
            call.tap.flush()
        if call.shown is not None:
            call.shown.flush()
        if call.capture is not None and error is not INTERRUPTED:
            await call.capture.prepare(call.request, call.reply)
        call.is_recorded = True
        if call.endpoint.is_stored_response:
            self._background.take_result(call)
        elif call.meter.in_background and error is not INTERRUPTED:
            self._background.follow(call)
        self._stored.claim(call)
        self._chooser.learn(call)
        self._recorder.end(call, error)
        self._estimator.learn(call)
        self._attempts.tell_budget(call)
