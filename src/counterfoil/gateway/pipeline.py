"""The way of a call: admit, route, hold, relay, record."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from counterfoil.config import Config, Target
from counterfoil.errors import HttpError, stack_trace
from counterfoil.gateway import endpoints, headers, relay
from counterfoil.gateway.admission import Admission
from counterfoil.gateway.background import Background
from counterfoil.gateway.call import Call
from counterfoil.gateway.client import JSON, Client
from counterfoil.gateway.intake import read_request
from counterfoil.gateway.models import ModelList
from counterfoil.gateway.outbound import address
from counterfoil.gateway.ports import Owners, Sink, Upstream
from counterfoil.gateway.quoter import Quoter
from counterfoil.gateway.recorder import INTERRUPTED, Recorder
from counterfoil.gateway.rejections import Rejections
from counterfoil.gateway.routing import Router, missing_model
from counterfoil.gateway.stored import StoredObjects
from counterfoil.gateway.watch import Watch
from counterfoil.pricing.pricer import Pricer
from counterfoil.records.gate import LiveGate
from counterfoil.wire.protocols import RESPONSES
from counterfoil.wire.tap import Tap

logger = logging.getLogger(__name__)


class Pipeline:
    def __init__(
        self,
        config: Config,
        gate: LiveGate,
        admission: Admission,
        upstream: Upstream,
        sink: Sink,
        rejections: Rejections | None,
        owners: Owners = lambda _: {},
        member_secrets: Callable[[int | None], Sequence[str]] = lambda _: (),
    ) -> None:
        self._member_secrets = member_secrets
        self._timeouts = config.timeouts
        self._admission = admission
        self._upstream = upstream
        self._router = Router(config)
        pricer = Pricer(self._router.target_at)
        self._quoter = Quoter(pricer, self._router)
        self._recorder = Recorder(gate, pricer, sink, rejections)
        self._stored = StoredObjects(owners)
        self._background = Background(upstream, self._recorder, self._stored)
        self._models = ModelList(self._router, upstream, self._recorder)
        self._under_way: dict[Call, Watch] = {}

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
            call.target = await self._route(client, call)
            return await self._relay(client, call)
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
        return await client.refuse(error)

    def cut_stopped_calls(self) -> None:
        for call, watch in self._under_way.items():
            try:
                self._admission.check_open(call)
            except HttpError as verdict:
                watch.stop(verdict)

    def close(self) -> None:
        self._background.close()

    async def _route(self, client: Client, call: Call) -> Target:
        if call.endpoint is endpoints.STORED_RESPONSE:
            name = await self._stored.provider_of(endpoints.stored_response_id(call.visit.path), call.caller.key_id)
            if (provider := self._router.provider(name)) is None:
                raise HttpError(404, "response_not_found", f"Its provider, `{name}`, is no longer set up.")
            return Target(provider)
        call.request = request = await read_request(client, call)
        if request.model is None and call.endpoint.needs_model:
            raise missing_model()
        target = self._router.target(request.model, call.endpoint.protocol.name)
        if call.endpoint.protocol is RESPONSES:
            await self._stored.check_references(call, request)
        return target

    async def _relay(self, client: Client, call: Call) -> None:
        self._admission.check_open(call)  # its body may have been slow to come
        self._admission.check_models(call)
        with Watch(client, call, self._timeouts) as watch:
            self._under_way[call] = watch
            try:
                if call.endpoint.billed:
                    call.hold = await self._admission.hold(call, partial(self._quoter.quote, call))
                rest = await self._exchange(client, call, watch)
            finally:
                del self._under_way[call]
        await self._finish(call)
        if call.tap is None:
            await client.reply(call.provider_status or 200, call.reply_headers, call.reply_body)
        else:
            await client.write(rest, more=False)

    async def _exchange(self, client: Client, call: Call, watch: Watch) -> bytes:
        """Returns what is left of a stream after its last event."""
        outbound = address(call)
        self._recorder.begin(call)
        if call.endpoint is endpoints.CREATE_RESPONSE:
            self._stored.expect(call)
        watch.heard_at = time.monotonic()
        reply = await self._upstream.send(outbound)
        try:
            if not relay.take_head(call, reply):
                await relay.take_body(call, reply, watch)
                return b""
            if call.capture and call.capture.is_sampled:
                call.tap = Tap(call.meter, call.endpoint.protocol.new_rebuilder(), call.capture.raw_limit)
            else:
                call.tap = Tap(call.meter)
            self._tell_budget(call)
            return await relay.relay_stream(call, reply, client, watch, call.tap, self._finish)
        finally:
            reply.close()

    async def _finish(self, call: Call, error: HttpError | None = None) -> None:
        """The one exit of every call. It runs before the client has its last byte."""
        if call.is_recorded:
            return
        if call.tap is not None:
            call.tap.catch_up()
        if call.capture is not None and error is not INTERRUPTED:
            await call.capture.prepare(call.request, call.tap or call.reply_body)
        call.is_recorded = True
        if call.endpoint is endpoints.STORED_RESPONSE:
            self._background.take_result(call)
        elif call.meter.in_background and error is not INTERRUPTED:
            self._background.follow(call)
        self._stored.claim(call)
        self._recorder.end(call, error)
        self._quoter.learn(call)
        self._tell_budget(call)

    def _tell_budget(self, call: Call) -> None:
        call.visit.budget_headers = headers.about_budget(self._admission.remaining(call), call.lowered_limit)
