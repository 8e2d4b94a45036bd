"""Turns a call into its record, through the gate and into the sink."""

import logging
import time
from typing import Any

from msgspec.structs import replace

from counterfoil import money
from counterfoil.budget import Charge
from counterfoil.errors import HttpError, Rejection, stack_trace
from counterfoil.gateway import billing
from counterfoil.gateway.call import Call
from counterfoil.gateway.capture import Capture
from counterfoil.gateway.endpoints import JUDGE, JUDGE_PATH
from counterfoil.gateway.ports import Hold, Sink
from counterfoil.gateway.rejections import MISTAKES_PER_WINDOW, Rejections
from counterfoil.gateway.visit import Visit, decode_headers
from counterfoil.pricing.cost import FREE, Cost
from counterfoil.pricing.pricer import Pricer
from counterfoil.records.gate import Gate, LiveGate
from counterfoil.records.record import Attempt, Bodies, Caller, Labels, Outcome, Record, failed_outcome

logger = logging.getLogger(__name__)

INTERRUPTED = HttpError(503, "interrupted", "The call was interrupted: the gateway stopped before it ended.")
ROOM_WITHOUT_BODIES = 8 << 10
_ROOM_FOR_A_REPLY = 1 << 20


class Recorder:
    def __init__(self, gate: LiveGate, pricer: Pricer, sink: Sink, rejections: Rejections | None) -> None:
        """With no `rejections`, each refusal has a record of its own, with its request."""
        self._gate = gate
        self._pricer = pricer
        self._sink = sink
        self._rejections = rejections

    def check_room(self) -> None:
        self._sink.check_room()

    def begin(self, call: Call) -> None:
        """Writes the record that stands if the process dies. No provider may be called before this."""
        assert call.target is not None
        gate = self._gate.current.knowing(*call.secrets)
        usage, cost = billing.estimate(call, call.target, self._pricer)
        opening = _opening(call, gate)
        opening.charge, opening.metadata = _charge(call, call.hold), call.metadata.copy()
        cost = billing.as_billed(call, billing.at_worst(call, cost))
        attempt = Attempt(call.target.provider.name, gate.label(call.provider_model), cost, usage=usage)
        opening.attempts = *call.earlier, attempt
        room = ROOM_WITHOUT_BODIES
        if gate.settings.log_input_output and call.endpoint is not JUDGE:
            call.capture = call.capture or Capture(gate, call.visit.headers)
            if call.capture.is_sampled and call.request is not None:
                room += len(call.request.body) + min(gate.settings.max_logged_body_bytes, _ROOM_FOR_A_REPLY)
        self._sink.begin(opening, room)
        call.opening = opening

    def close_attempt(self, call: Call) -> None:
        """Another follows. What this one cost counts against the budget from now."""
        if call.tap is not None:
            call.tap.catch_up()
        gate = self._gate.current.knowing(*call.secrets)
        attempt = self._attempt(call, gate, gate.headers(decode_headers(call.reply_headers)), is_interrupted=False)
        call.earlier += (attempt,)
        if call.hold:
            _note_budget(call.metadata, call.hold, attempt.cost)
            call.hold.book(attempt.cost.worth)
            call.booked += (call.hold,)

    def end(self, call: Call, error: HttpError | None) -> Record:
        gate = self._gate.current.knowing(*call.secrets)
        record = call.ending = replace(call.opening or _opening(call, gate), attempts=())
        record.status_code, record.outcome, message = _ending(call, error)
        record.error_message = message and gate.text(message)
        if error is not None and error.status == 500 and error.__cause__ is not None:
            record.error_stack_trace = stack_trace(error.__cause__)
        record.response_time_ms = _ms(time.monotonic() - call.started)
        if call.first_output_at is not None:
            record.ttft_ms = _ms(call.first_output_at - call.started)
        record.metadata = _metadata(call, gate, error)
        if call.opening is not None:
            self._add_exchange(record, call, gate)
        elif self._rejections is None or call.endpoint is JUDGE:
            record.metadata["rejected"] = True
            record.bodies = record.bodies and Capture(gate, {}).bodies(call.request, b"")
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

    def _add_exchange(self, record: Record, call: Call, gate: Gate) -> None:
        headers = record.response_headers = gate.headers(decode_headers(call.reply_headers))
        record.attempts = call.earlier
        if call.outbound is not None:
            record.attempts += (self._attempt(call, gate, headers, is_interrupted=record.outcome == "interrupted"),)
        record.stored_ids = call.stored_ids
        record.bodies = None
        # Switching bodies off holds for the calls that are under way too.
        if call.capture is not None and gate.settings.log_input_output:
            record.bodies = call.capture.bodies(call.request, call.reply)
            if call.capture.withheld_raw:
                record.metadata["raw_stream_withheld"] = True

    def _attempt(self, call: Call, gate: Gate, headers: dict[str, str], *, is_interrupted: bool) -> Attempt:
        assert call.target is not None
        usage, cost = billing.bill(call, call.target, self._pricer)
        if is_interrupted or billing.may_run_on(call):
            cost = billing.at_worst(call, cost)
        return Attempt(
            call.target.provider.name,
            gate.label(call.provider_model),
            billing.as_billed(call, cost),
            call.provider_status,
            usage,
            tuple(replace(side, model=gate.label(side.model)) for side in call.meter.side_usage if usage),
            gate.label(call.meter.model),
            gate.label(headers.get("x-provider-request-id") or headers.get("request-id")),
            gate.label(call.meter.response_id),
        )


def record_of(visit: Visit, caller: Caller, gate: Gate) -> Record:
    """What the head of a request says. Until it is given an ending, it stands as interrupted."""
    labels = visit.labels
    return Record(
        request_id=visit.request_id,
        timestamp_us=visit.timestamp_us,
        caller=caller,
        labels=Labels(
            gate.text(labels.correlation_id),
            labels.trace_id,
            gate.label(labels.session_id),
            gate.label(labels.agent_id),
        ),
        method=visit.method,
        endpoint=gate.label(visit.path) or "",
        client_ip=visit.client_ip,
        status_code=INTERRUPTED.status,
        outcome="interrupted",
        error_message=INTERRUPTED.message,
        request_headers=gate.headers(visit.headers),
        # Empty, and a refusal's stay so: it is cheap to provoke, and must not be a way to fill the disk.
        bodies=Bodies() if gate.settings.log_input_output else None,
    )


def internal_error(visit: Visit, bug: Exception) -> HttpError:
    logger.error("Call %s failed unexpectedly:\n%s", visit.request_id, stack_trace(bug))
    error = HttpError(500, "internal_error", "Counterfoil failed on this call. Its log row says where.")
    error.__cause__ = bug
    return error


def _opening(call: Call, gate: Gate) -> Record:
    record = record_of(call.visit, call.caller, gate)
    record.parent_request_id, record.model = call.parent_request_id, gate.label(call.model)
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


def _charge(call: Call, hold: Hold | None) -> Charge | None:
    return hold.charge if hold else call.booked[-1].charge if call.booked else None


def _metadata(call: Call, gate: Gate, error: HttpError | None) -> dict[str, Any]:
    metadata = call.metadata.copy()
    if call.tap or call.shown:
        metadata["streaming"] = True
    if call.tap and call.tap.unreadable_events:
        metadata["unreadable_events"] = call.tap.unreadable_events
    if call.translation:
        metadata["translation"] = {"to": call.protocol.name, "notes": list(map(gate.label, call.translation.notes))}
    if call.edits:
        metadata["edits"] = call.edits.copy()
    if call.visit.otel_trace_id:
        metadata["otel_trace_id"] = call.visit.otel_trace_id
    if call.is_notional:
        metadata["notional"] = True
    if call.billed_later:
        metadata["billed_on"] = f"{call.visit.request_id}:background"
    if error is not None:
        metadata["error_code"] = error.code
    return metadata


def _note_budget(metadata: dict[str, Any], hold: Hold, cost: Cost) -> None:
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
