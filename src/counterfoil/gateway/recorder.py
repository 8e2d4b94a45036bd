"""Turns a call into its record, through the gate and into the sink."""

import logging
import time
from typing import Any

from msgspec.structs import replace

from counterfoil.core import money
from counterfoil.core.budget import Charge
from counterfoil.core.errors import HttpError, Rejection, stack_trace
from counterfoil.gateway import billing
from counterfoil.gateway.call import Call
from counterfoil.gateway.capture import BodyCapture
from counterfoil.gateway.endpoints import JUDGE, JUDGE_PATH
from counterfoil.gateway.ports import Reservation, Sink
from counterfoil.gateway.rejections import MISTAKES_PER_WINDOW, RejectionAggregator
from counterfoil.gateway.visit import RequestInfo, decode_headers
from counterfoil.pricing.cost import FREE, Cost
from counterfoil.pricing.pricer import Pricer
from counterfoil.records.privacy import LivePrivacyFilter, PrivacyFilter
from counterfoil.records.record import Attempt, Bodies, Caller, Labels, Outcome, Record, failed_outcome

logger = logging.getLogger(__name__)

INTERRUPTED = HttpError(503, "interrupted", "The call was interrupted: the gateway stopped before it ended.")
ROOM_WITHOUT_BODIES = 8 << 10
_ROOM_FOR_A_REPLY = 1 << 20


class Recorder:
    def __init__(
        self, privacy: LivePrivacyFilter, pricer: Pricer, sink: Sink, rejections: RejectionAggregator | None
    ) -> None:
        """With no `rejections`, each refusal has a record of its own, with its request."""
        self._privacy = privacy
        self._pricer = pricer
        self._sink = sink
        self._rejections = rejections

    def check_room(self) -> None:
        self._sink.check_room()

    def begin(self, call: Call) -> None:
        """Writes the record that stands if the process dies. No provider may be called before this."""
        assert call.target is not None
        privacy = self._privacy.current.with_secrets(*call.secrets)
        usage, cost = billing.estimate(call, call.target, self._pricer)
        opening = _opening(call, privacy)
        opening.charge, opening.metadata = _charge(call, call.hold), call.metadata.copy()
        cost = billing.as_billed(call, billing.at_worst(call, cost))
        attempt = Attempt(call.target.provider.name, privacy.label(call.provider_model), cost, usage=usage)
        opening.attempts = *call.earlier, attempt
        room = ROOM_WITHOUT_BODIES
        if privacy.settings.log_input_output and call.endpoint is not JUDGE:
            call.capture = call.capture or BodyCapture(privacy, call.info.headers)
            if call.capture.is_sampled and call.request is not None:
                room += len(call.request.body) + min(privacy.settings.max_logged_body_bytes, _ROOM_FOR_A_REPLY)
        self._sink.begin(opening, room)
        call.opening = opening

    def close_attempt(self, call: Call) -> None:
        """Another follows. What this one cost counts against the budget from now."""
        if call.tap is not None:
            call.tap.flush()
        privacy = self._privacy.current.with_secrets(*call.secrets)
        attempt = self._attempt(
            call, privacy, privacy.headers(decode_headers(call.reply_headers)), is_interrupted=False
        )
        call.earlier += (attempt,)
        if call.hold:
            _note_budget(call.metadata, call.hold, attempt.cost)
            call.hold.book(attempt.cost.worth)
            call.booked += (call.hold,)

    def end(self, call: Call, error: HttpError | None) -> Record:
        privacy = self._privacy.current.with_secrets(*call.secrets)
        record = call.ending = replace(call.opening or _opening(call, privacy), attempts=())
        record.status_code, record.outcome, message = _ending(call, error)
        record.error_message = message and privacy.text(message)
        if error is not None and error.status == 500 and error.__cause__ is not None:
            record.error_stack_trace = stack_trace(error.__cause__)
        record.response_time_ms = _ms(time.monotonic() - call.started)
        if call.first_output_at is not None:
            record.ttft_ms = _ms(call.first_output_at - call.started)
        record.metadata = _metadata(call, privacy, error)
        if call.opening is not None:
            self._add_exchange(record, call, privacy)
        elif self._rejections is None or call.endpoint is JUDGE:
            record.metadata["rejected"] = True
            record.bodies = record.bodies and BodyCapture(privacy, {}).bodies(call.request, b"")
        elif error is not None:
            self._rejections.note(record, own_rows=1 if isinstance(error, Rejection) else MISTAKES_PER_WINDOW)
            return record
        hold = None if call.billed_later else call.hold
        record.charge = _charge(call, hold)
        cost = record.attempts[-1].cost if len(record.attempts) > len(call.earlier) else FREE
        if hold:
            _note_budget(record.metadata, hold, cost)
        self._sink.end(record)
        if hold:
            hold.settle(cost.worth)
        for booked in call.booked:
            booked.settle(0)
        return record

    def _add_exchange(self, record: Record, call: Call, privacy: PrivacyFilter) -> None:
        headers = record.response_headers = privacy.headers(decode_headers(call.reply_headers))
        record.attempts = call.earlier
        if call.outbound is not None:
            record.attempts += (self._attempt(call, privacy, headers, is_interrupted=record.outcome == "interrupted"),)
        record.stored_ids = call.stored_ids
        record.bodies = None
        # Switching bodies off holds for the calls that are under way too.
        if call.capture is not None and privacy.settings.log_input_output:
            record.bodies = call.capture.bodies(call.request, call.reply)
            if call.capture.withheld_raw:
                record.metadata["raw_stream_withheld"] = True

    def _attempt(self, call: Call, privacy: PrivacyFilter, headers: dict[str, str], *, is_interrupted: bool) -> Attempt:
        assert call.target is not None
        usage, cost = billing.bill(call, call.target, self._pricer)
        if is_interrupted or billing.may_run_on(call):
            cost = billing.at_worst(call, cost)
        return Attempt(
            call.target.provider.name,
            privacy.label(call.provider_model),
            billing.as_billed(call, cost),
            call.provider_status,
            usage,
            tuple(replace(side, model=privacy.label(side.model)) for side in call.meter.side_usage if usage),
            privacy.label(call.meter.model),
            privacy.label(headers.get("x-provider-request-id") or headers.get("request-id")),
            privacy.label(call.meter.response_id),
        )


def record_of(info: RequestInfo, caller: Caller, privacy: PrivacyFilter) -> Record:
    """What the head of a request says. Until it is given an ending, it stands as interrupted."""
    labels = info.labels
    return Record(
        request_id=info.request_id,
        timestamp_us=info.timestamp_us,
        caller=caller,
        labels=Labels(
            privacy.text(labels.correlation_id),
            labels.trace_id,
            privacy.label(labels.session_id),
            privacy.label(labels.agent_id),
        ),
        method=info.method,
        endpoint=privacy.label(info.path) or "",
        client_ip=info.client_ip,
        status_code=INTERRUPTED.status,
        outcome="interrupted",
        error_message=INTERRUPTED.message,
        request_headers=privacy.headers(info.headers),
        # Empty, and a refusal's stay so: it is cheap to provoke, and must not be a way to fill the disk.
        bodies=Bodies() if privacy.settings.log_input_output else None,
    )


def internal_error(info: RequestInfo, bug: Exception) -> HttpError:
    logger.error("Call %s failed unexpectedly:\n%s", info.request_id, stack_trace(bug))
    error = HttpError(500, "internal_error", "Counterfoil failed on this call. Its log row says where.")
    error.__cause__ = bug
    return error


def _opening(call: Call, privacy: PrivacyFilter) -> Record:
    record = record_of(call.info, call.caller, privacy)
    record.parent_request_id, record.model = call.parent_request_id, privacy.label(call.model)
    if call.endpoint is JUDGE:
        record.log_type, record.endpoint, record.bodies = "judge", JUDGE_PATH, None
    return record


def _ending(call: Call, error: HttpError | None) -> tuple[int, Outcome, str | None]:
    """The status, the outcome and our own diagnosis."""
    status, meter = call.provider_status or 200, call.meter
    # An SDK hangs up as soon as it reads an error event, so that comes before the hang-up.
    if meter.failed and status < 300 and call.endpoint.billed:
        return status, "error", f"The provider reported an error inside a reply with status {status}."
    if error is INTERRUPTED:
        return error.status, "interrupted", error.message
    if error is not None:
        return error.status, failed_outcome(error.status), error.message
    if status >= 400:
        return status, failed_outcome(status), f"The provider answered with status {status}."
    if call.tap is not None and not meter.complete:
        return 502, "error", "The provider's stream ended before its closing event."
    return status, "success", None


def _charge(call: Call, hold: Reservation | None) -> Charge | None:
    return hold.charge if hold else call.booked[-1].charge if call.booked else None


def _metadata(call: Call, privacy: PrivacyFilter, error: HttpError | None) -> dict[str, Any]:
    metadata = call.metadata.copy()
    if call.tap or call.shown:
        metadata["streaming"] = True
    if call.tap and call.tap.unreadable_events:
        metadata["unreadable_events"] = call.tap.unreadable_events
    if call.translation:
        metadata["translation"] = {"to": call.protocol.name, "notes": list(map(privacy.label, call.translation.notes))}
    if call.edits:
        metadata["edits"] = call.edits.copy()
    if call.info.otel_trace_id:
        metadata["otel_trace_id"] = call.info.otel_trace_id
    if call.is_notional:
        metadata["notional"] = True
    if call.billed_later:
        metadata["billed_on"] = f"{call.info.request_id}:background"
    if error is not None:
        metadata["error_code"] = error.code
    return metadata


def _note_budget(metadata: dict[str, Any], hold: Reservation, cost: Cost) -> None:
    """What a cap did to an earlier attempt stays on record."""
    if not hold.is_capped:
        return
    budget = metadata["budget"] = metadata.get("budget", {}) | {"held_usd": money.to_usd(hold.amount)}
    if hold.output_limit is not None:
        budget["clamped_max_tokens"] = hold.output_limit
    if overshoot := hold.overshoot(cost.amount or 0):
        budget["overshoot_usd"] = money.to_usd(overshoot)


def _ms(seconds: float) -> float:
    return round(seconds * 1000, 2)
