"""One attempt at one provider: reserve its cost, send the request, relay and meter the response, and book the cost."""

import time
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from counterfoil.core.errors import HttpError, ProviderError
from counterfoil.gateway import costs, cuts, headers
from counterfoil.gateway.attempt_log import AttemptTimes, note_failure, provider_request_id, refused_attempt
from counterfoil.gateway.client import JSON, ClientConnection
from counterfoil.gateway.media import relay_media
from counterfoil.gateway.opening import read_opening
from counterfoil.gateway.ports import Reservation
from counterfoil.gateway.prompt_tokens import Outline
from counterfoil.gateway.provider_request import build_provider_request, keep_within
from counterfoil.gateway.recorder import OpenRecord, Status
from counterfoil.gateway.relay import MAX_RESPONSE, StreamRelay, too_large
from counterfoil.gateway.request_info import decode_headers
from counterfoil.gateway.services import Services
from counterfoil.gateway.types import Call, ObservedResponse, PreparedAttempt
from counterfoil.gateway.watchdog import Watchdog
from counterfoil.pricing.cost import FREE, CostBound
from counterfoil.records.masking import mask
from counterfoil.records.privacy import MIN_SECRET
from counterfoil.records.record import Attempt, Record
from counterfoil.routing.failures import Failure, classify, no_answer
from counterfoil.upstream.base import ProviderRequest, ProviderResponse, SendState, StreamableResponse
from counterfoil.wire.jsontext import BadJson
from counterfoil.wire.meter import Meter
from counterfoil.wire.observer import StreamObserver
from counterfoil.wire.provider_errors import error_object

Finish = Callable[["Exchange"], Awaitable[None]]  # writes the call's record
Download = Callable[[ProviderResponse], Awaitable[None]]

_UNMISTAKABLE_SECRET = 20  # a model may well write a shorter "key", such as sk-no-key-required, of its own accord


class Exchange:
    """One attempt in progress, which owns its reservation and its response.

    It sends a `PreparedAttempt`. When it closes, it adds an `Attempt`, the stored form, to the call's record.
    """

    def __init__(
        self,
        services: Services,
        call: Call,
        attempt: PreparedAttempt,
        record: OpenRecord,
        client_stream: StreamObserver | None = None,
    ) -> None:
        provider = attempt.target.provider
        self._services = services
        self.call = call
        self.attempt = attempt
        self.record = record
        self.reservation: Reservation | None = None
        self.output_limit: int | None = None  # set if a budget lowered it
        self.send_state = SendState(provider.secrets)
        self.response = ObservedResponse(attempt.endpoint.protocol.new_meter(provider.profile))
        self.response.meter.request, self.response.meter.model_profile = attempt.request, attempt.model_profile
        # Set if the client's stream is not the provider's: it is translated, or it joins several rounds.
        self.client_stream = client_stream
        self.assembles_stream = False  # even if bodies are not kept, for a hook that reads the response
        self.times = AttemptTimes()
        self.failure: Failure | None = None  # set by whoever runs it, once it has ended
        self._bound: CostBound | None = None
        self._outline: Outline | None = None
        self._provisional: Attempt | None = None  # set from `begin` to `close`
        self._client_error: HttpError | None = None  # set if the response is read on after its client has left

    @property
    def wants_tools(self) -> bool:
        return self.attempt.tool_loop is not None and self.attempt.tool_loop.wants_more

    @property
    def client_response(self) -> StreamObserver | bytes:
        """What the client gets, which is also what the record keeps."""
        if not self.record.capture or (self._client_error and "streaming" not in self.record.metadata):
            return b""
        return self.client_stream or self.response.stream or self.response.for_record(self.call.endpoint.protocol)

    # Sending

    async def run(self, client: ClientConnection, watchdog: Watchdog, finish: Finish, hold_seconds: float) -> bytes:
        """Make the attempt. A stream goes to the client as it arrives, and its unsent end is returned.

        Only its opening waits, for up to `hold_seconds`. If it fails by then, it becomes the response's body.
        """
        request = await self.prepare()
        watchdog.last_read_at = self.response.sent_at = self.times.sent_at = time.monotonic()
        watchdog.reader, watchdog.awaits_provider = self, True
        source = await self._services.upstream.send(request, self.send_state)
        try:
            is_stream = self._read_headers(source)
            if not (is_stream or (source.status < 300 and request.protocol.is_media(self.response.content_type))):
                await self._read_body(source, watchdog)
                return b""
            client.set_budget_headers(self._services.admission.visible_budget(self.call), self.output_limit)
            if is_stream:
                return await self._relay_stream(request, source, client, watchdog, finish, hold_seconds)
            await relay_media(source, self.response, client, watchdog, MAX_RESPONSE)
            return b""
        finally:
            source.close()

    async def fetch(self, request: ProviderRequest, download: Download | None = None) -> None:
        """Send a request and read all of its response, or leave a successful one to `download`."""
        source = await self._services.upstream.send(request, self.send_state)
        try:
            self._read_headers(source)
            await (download(source) if download and source.status < 300 else self._read_body(source, None))
        finally:
            source.close()

    async def prepare(self) -> ProviderRequest:
        """Reserve the maximum cost, build the request and write the provisional record. Nothing is sent before this."""
        if self.call.endpoint.billed:
            self.reservation = await self._services.admission.reserve(self.call, self.attempt, self._max_cost)
            self.output_limit = self.reservation.output_limit if self.reservation else None
        budget_edits: list[str] = []
        if self._bound and self.reservation and self.reservation.amount:
            bound = self._bound.paid_by(self.reservation.amount, self.output_limit)
            self.attempt, budget_edits = keep_within(self.attempt, bound)
        request, edits = build_provider_request(self.call, self.attempt, self.output_limit)
        for edit in edits + budget_edits:
            self.record.note_edit(edit)
        self.begin()
        return request

    def begin(self) -> None:
        """Write the record that stands if the process dies, in which this attempt counts at its maximum cost."""
        attempt, request = self.attempt, self.call.request
        usage, cost = costs.price_unfinished(self._services.pricer, attempt, self.response.meter, self.reservation)
        model = self.record.privacy.label(attempt.provider_model)
        estimate = Attempt(attempt.target.provider.name, model, cost, usage=usage)
        self.record.begin(len(request.body) if request else 0, estimate, self.reservation)
        self._provisional = estimate

    def _max_cost(self, room: int) -> CostBound | None:
        bound, self._outline = self._services.estimator.max_cost(self.call, self.attempt, room)
        request = self.attempt.untranslated_request  # a translation may have added a limit that nobody set
        if bound and bound.output_rate and request and not self.call.endpoint.protocol.output_limit.read(request):
            bound = bound._replace(is_open_ended=True)
        self._bound = bound
        return bound

    # Receiving

    def _read_headers(self, source: ProviderResponse) -> bool:
        """Note the status and the headers, and tell whether a stream follows."""
        response = self.response
        response.status = status = source.status
        response.headers = passed = headers.to_client(source.headers)
        if (values := b"\n".join([value for _, value in passed])) != self._mask_key(values, is_header=True):
            response.headers = [(name, self._mask_key(value, is_header=True)) for name, value in passed]
        if not (200 <= status < 300 or 400 <= status < 600):
            # Following a redirect would hand our key to whichever host it names.
            raise _bad_response(f"The provider answered with status {status}. Check its base URL.")
        response.content_type = (content_type := dict(response.headers).get(b"content-type")) or b""
        return status < 300 and self.attempt.endpoint.protocol.is_stream(content_type, self.attempt.request)

    async def _read_body(self, source: ProviderResponse, watchdog: Watchdog | None) -> None:
        """Read and meter an unstreamed response. It is held back whole, since nonsense must become a 502."""
        chunks, size = [], 0
        while chunk := await source.read():
            chunks.append(chunk)
            if (size := size + len(chunk)) > MAX_RESPONSE:
                raise too_large()
            if watchdog:
                watchdog.last_read_at = time.monotonic()
        response, is_ok, billed = self.response, source.status < 400, self.call.endpoint.billed
        response.body = body = b"".join(chunks)
        response.is_whole = True
        try:
            response.meter.read_body(body)
        except BadJson as error:
            if is_ok and (body or billed):
                raise _bad_response(f"The provider's response {error}.") from None
        if response.meter.is_unrecognised and is_ok and billed:
            raise _bad_response("The provider's response is JSON, but no answer. Check its base URL.")
        if response.meter.failed or not is_ok:
            response.error = error_object(body)
        response.body = body = self._mask_key(body)
        if self.client_stream:
            return  # an earlier round began a stream, so this body cannot reach the client
        if translation := self.attempt.translation:
            response.body = translation.response(body) if is_ok else translation.error(source.status, body)
            response.headers = headers.with_type(response.headers, JSON[1])
        if self.attempt.tool_loop and is_ok and not response.meter.failed:
            response.body = self.attempt.tool_loop.response(response.body)

    async def _relay_stream(
        self,
        request: ProviderRequest,
        source: StreamableResponse,
        client: ClientConnection,
        watchdog: Watchdog,
        finish: Finish,
        hold_seconds: float,
    ) -> bytes:
        """Pass on whole events as they arrive, and return the bytes after the last one."""
        meter, form = self.response.meter, request.protocol.stream
        framer, mask_key = form.new_framer(), form.on_text(self._mask_key)
        (stream, observe), client_stream = self._observe_stream(mask_key), self.client_stream
        client_meter = client_stream.meter if client_stream else meter
        watchdog.start()
        if form.content_type != (client_type := self.call.endpoint.protocol.stream.content_type):
            self.response.headers = headers.with_type(self.response.headers, client_type)
        events = await read_opening(source, framer, stream, observe, watchdog, hold_seconds) if hold_seconds else b""
        if meter.failed and stream.is_opening:
            self.response.body, self.response.is_whole = self._end_stream(request, events + framer.flush()), True
            return b""
        if not client.has_started:
            await client.start_response(source.status, self.response.headers)
        edit = self._editor(request, mask_key)
        relay = StreamRelay(client, watchdog, self.record, framer, meter, client_meter, observe, edit)
        try:
            await relay.run(source, events, partial(finish, self))
        except HttpError as error:
            if error.code != "provider_bad_reply" and (rest := framer.flush()):  # an oversized event is dropped
                observe(rest)
                await client.write(b"" if client_stream or form.error_event else mask_key(rest))
            raise
        observe(rest := framer.flush())
        self.flush()
        self.response.is_whole = meter.complete
        return self._end_stream(request, rest)

    def _editor(self, request: ProviderRequest, mask_key: Callable[[bytes], bytes]) -> Callable[[bytes], bytes]:
        """Return the function that turns the provider's events into the client's."""
        filter_events, client_stream = request.filter_events, self.client_stream

        def edit(events: bytes) -> bytes:
            events = mask_key(filter_events(events) if filter_events else events)
            if client_stream:
                client_stream.feed(events := self._rewrite(events))
            return events

        return edit if filter_events or client_stream else mask_key

    def _end_stream(self, request: ProviderRequest, rest: bytes) -> bytes:
        """Return the last bytes of the provider's stream as the client gets them."""
        mask_key = request.protocol.stream.on_text(self._mask_key)
        rest = mask_key(request.filter_events(rest) if request.filter_events else rest)
        if self.client_stream:
            self.client_stream.feed(rest := self._rewrite(rest and rest + b"\n\n", is_last=True))
        return rest

    def _observe_stream(self, mask_key: Callable[[bytes], bytes]) -> tuple[StreamObserver, Callable[[bytes], None]]:
        """Set up the observers of the provider's stream and the client's. Return the first, and what feeds it."""
        meter = self.response.meter
        if self.attempt.translation or self.attempt.tool_loop:
            stream = StreamObserver(self.attempt.endpoint.protocol.stream, meter)
            self.client_stream = self.client_stream or self._capturing_observer(self.call.endpoint.protocol.new_meter())
        else:
            stream = self._capturing_observer(meter)
        self.response.stream = stream
        if self.attempt.target.provider.fetches_credentials:
            # The privacy filter of this call's bodies may be older than a key that was fetched for it.
            return stream, lambda events: stream.feed(mask_key(events))
        return stream, stream.feed

    def _capturing_observer(self, meter: Meter) -> StreamObserver:
        protocol, capture = self.call.endpoint.protocol, self.record.capture
        if capture and capture.is_sampled:
            return StreamObserver(protocol.stream, meter, protocol.new_accumulator(), capture.raw_limit)
        return StreamObserver(protocol.stream, meter, protocol.new_accumulator() if self.assembles_stream else None)

    def _rewrite(self, events: bytes, *, is_last: bool = False) -> bytes:
        for stage in (self.attempt.translation, self.attempt.tool_loop):
            if stage:
                events = stage.events(events) + (stage.end() if is_last else b"")
        return events

    def _mask_key(self, data: bytes, *, is_header: bool = False) -> bytes:
        """Mask the provider's key, which its errors may echo."""
        for key in self.send_state.secrets:
            if data.find(key.encode()) >= 0:  # `in` first tries it as a number, which costs more than the search
                by_model = not (is_header or self.response.meter.failed or (self.response.status or 0) >= 400)
                is_fetched = self.attempt.target.provider.fetches_credentials
                if len(key) >= (_UNMISTAKABLE_SECRET if by_model and not is_fetched else MIN_SECRET):
                    self.record.note_edit("provider_key_masked")
                    data = data.replace(key.encode(), mask(key).encode())
        return data

    # Ending

    def can_hang_up(self) -> bool:
        """Tell whether the cost would be known well enough if the provider's connection were closed now."""
        self.flush()
        if not (self.send_state.may_be_billed and self.call.endpoint.billed):
            return True
        is_paid = costs.may_cost_money(self._services.pricer, self.attempt, self.response.meter, self.reservation)
        return not is_paid or cuts.can_hang_up(self.attempt, self.response)

    def read_on(self, error: HttpError) -> None:
        """Note that the client has left. The rest of the response is metered, but is not kept in the record."""
        self._client_error, self.send_state.is_wanted = error, False
        self.record.metadata["client_left_ms"] = self.record.elapsed_ms
        if stream := self.client_stream or self.response.stream:
            stream.stop_capturing()
            self.record.metadata["streaming"] = True

    def describe_failure(self, error: ProviderError | None = None) -> Failure | None:
        """Return what went wrong with this attempt, or None if it succeeded."""
        response, status = self.response, self.response.status or 200
        if error and not (response.stream and response.meter.failed):
            return no_answer(error, response.status, was_sent=self.send_state.may_be_billed)
        if status < 400 and not (response.meter.failed and self.call.endpoint.billed):
            return None
        headers, holder = dict(response.headers), response.stream.error if response.stream else response.error
        reported = self.attempt.endpoint.protocol.read_error(holder or {}, headers)
        return classify(status, headers, reported, is_callers_account=self.attempt.target.provider.is_notional)

    def end_stream_after(self, error: HttpError) -> bytes | None:
        """Return the bytes that end the client's stream properly in spite of an error, or None if nothing can."""
        if self.record.finished and error.status == 502:
            return b""  # only the connection broke, after the closing event
        tool_loop, is_between_rounds = self.attempt.tool_loop, self.wants_tools or not self.response.stream
        if tool_loop and self.client_stream and is_between_rounds and error.status != 499:
            self.client_stream.feed(event := tool_loop.failure(error))
            return event or None
        return self.call.error_event(error) if self.response.stream else None

    def hand_over_billing(self, request_id: str) -> None:
        """Leave the reservation and the cost to another record, which outlives this call."""
        self.reservation, self.send_state.may_be_billed = None, False
        self.record.metadata["billed_on"] = request_id

    def flush(self) -> None:
        """Meter the events that are still waiting to be read in a batch."""
        for stream in (self.response.stream, self.client_stream):
            if stream:
                stream.flush()

    def close(self, *, is_last: bool = False) -> dict[str, str]:
        """Add this attempt to the record and count its cost. Return its response headers, as a record keeps them."""
        self.flush()
        attempt, response, privacy, cost = self.attempt, self.response, self.record.privacy, FREE
        meter, headers = response.meter, decode_headers(response.headers)
        meter.read_headers(headers)
        kept = privacy.headers(headers)
        if provisional := self._provisional:
            self._provisional = usage = None
            if self.send_state.may_be_billed:
                pricer = self._services.pricer
                usage, cost = costs.price_response(pricer, attempt, response, self.reservation)
            closed = Attempt(
                provisional.provider,
                provisional.model,
                cost.masked(privacy.label),
                response.status,
                usage and replace(usage),  # the meter may read on after the closing event
                tuple(replace(side, model=privacy.label(side.model)) for side in meter.side_usage if usage),
                privacy.label(meter.model),
                provider_request_id(kept, privacy),
                privacy.label(meter.response_id),
            )
            self._add_to_record(closed, is_last=is_last)
            self._services.estimator.learn(self.call, attempt, meter, self._outline)
        if self.reservation:
            self.record.charge(self.reservation, cost)
            self.reservation = None
        return kept

    def _add_to_record(self, closed: Attempt, *, is_last: bool) -> None:
        record, times = self.record, self.times
        if refusal := self.send_state.key_refusal:
            refused = refused_attempt(closed, refusal, self.attempt.endpoint.protocol, record.privacy)
            AttemptTimes(times.waits_from, times.sent_at, refusal.answered_at).note_in(refused)
            record.add_attempt(refused)
            times = AttemptTimes(refusal.answered_at, refusal.resent_at, times.ended_at)
        if failure := self.failure or self.describe_failure():
            note_failure(closed, failure, record.privacy)
        if times.waits_from or not is_last:
            times.note_in(closed)
        record.add_attempt(closed)

    def finish_record(self, error: HttpError | None) -> Record:
        """Close this attempt as the call's last, and write the record."""
        record, stream, translation = self.record, self.response.stream, self.attempt.translation
        record.fields["response_headers"] = self.close(is_last=True)
        error = self._client_error or error
        bodies, metadata = record.capture_bodies(self.call.request, self.client_response), record.metadata
        if (stream or self.client_stream) and not self._client_error:
            metadata["streaming"] = True
        if stream and stream.unreadable_events:
            metadata["unreadable_events"] = stream.unreadable_events
        if translation:
            notes = list(map(record.privacy.label, translation.notes))
            metadata["translation"] = {"to": translation.endpoint.protocol.name, "notes": notes}
        if self.attempt.target.provider.is_notional:
            metadata["notional"] = True
        return record.finish(error, Status.from_response(self.response, self.describe_failure(), error), bodies)


def _bad_response(message: str) -> ProviderError:
    return ProviderError(502, "provider_bad_reply", message, retryable=False)  # nonsense comes back the same
