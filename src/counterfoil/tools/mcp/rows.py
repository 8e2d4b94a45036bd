"""Turns an operation into its record, through the gate and into the sink."""

import asyncio
import logging
import time

from msgspec.structs import replace

from counterfoil.clock import now_us
from counterfoil.errors import HttpError, Rejection, stack_trace
from counterfoil.gateway.capture import CAPTURE_FAILED, OFF_THE_LOOP_FROM, Capture
from counterfoil.gateway.ports import Sink
from counterfoil.gateway.recorder import ROOM_WITHOUT_BODIES, record_of
from counterfoil.gateway.rejections import MISTAKES_PER_WINDOW, Rejections
from counterfoil.ids import new_ulid
from counterfoil.records.gate import Gate, LiveGate
from counterfoil.records.record import Bodies, Outcome, Record, failed_outcome
from counterfoil.tools.mcp import summary
from counterfoil.tools.mcp.operation import Operation
from counterfoil.wire import jsontext
from counterfoil.wire.jsonrpc import Message

logger = logging.getLogger(__name__)

_ROOM_FOR_A_RESULT = 1 << 20


class Rows:
    def __init__(self, gate: LiveGate, sink: Sink) -> None:
        self._gate = gate
        self._sink = sink
        self._rejections = Rejections(sink)

    def gate_for(self, operation: Operation) -> Gate:
        return self._gate.current.knowing(operation.visit.credential, *operation.secrets)

    def begin(self, operation: Operation) -> None:
        """Writes the record that stands if the process dies. No request may reach a server before this."""
        if operation.message is None or not operation.is_limited:
            return
        if operation.is_handshake:
            self._sink.check_room()
            return
        opening = self._record(operation)
        room = len(operation.message.text) + _ROOM_FOR_A_RESULT if opening.bodies else 0
        self._sink.begin(opening, ROOM_WITHOUT_BODIES + room)
        operation.opening = opening

    async def end(self, operation: Operation, error: HttpError | None = None) -> None:
        """The one exit of every operation. It runs before the client has its last byte."""
        if operation.is_recorded:
            return
        bodies = await self._bodies(operation)
        operation.is_recorded = True
        status, outcome, message = _ending(operation, error)
        if operation.opening is None and _is_routine(operation, status, outcome):
            return
        gate, record = self.gate_for(operation), replace(operation.opening or self._record(operation))
        record.status_code, record.outcome, record.error_message = status, outcome, message and gate.text(message)
        record.response_time_ms = round((time.monotonic() - operation.started) * 1000, 2)
        record.response_headers = gate.headers(operation.reply_headers)
        if error is not None:
            record.metadata = record.metadata | {"error_code": error.code}
            record.error_stack_trace = stack_trace(error.__cause__) if error.__cause__ else None
        if operation.opening is not None:
            record.bodies = bodies if gate.settings.log_input_output else None
            self._sink.end(record)
        elif operation.is_handshake and (status >= 500 or error is None):
            self._sink.end(record)
        else:
            self._rejections.note(record, 1 if isinstance(error, Rejection) else MISTAKES_PER_WINDOW)

    def note_process(self, opener: Operation, name: str, why: str, failed: bool, last_words: bytes = b"") -> None:
        """A `server_start` or `server_stop`, under the key and the run that the process was started for."""
        gate = self.gate_for(opener)
        record = replace(
            self._record(opener),
            request_id=new_ulid(),
            timestamp_us=now_us(),
            endpoint=f"/mcp/{opener.server_name}/{name}",
            status_code=502 if failed else 200,
            outcome="error" if failed else "success",
            error_message=why if failed else None,
            request_headers={},
            metadata=_metadata(opener.server_name, name, "server", opener.server_name) | {"mcp_reason": why},
        )
        if last_words and record.bodies:
            stderr = jsontext.dumps({"stderr": last_words.decode(errors="replace")})
            is_sampled = Capture(gate, {}).is_sampled
            record.bodies = Bodies(response=gate.body(stderr)) if is_sampled else Bodies(sampled_out=True)
        self._sink.end(record)

    def close(self) -> None:
        self._rejections.close()

    def _record(self, operation: Operation) -> Record:
        gate, message = self.gate_for(operation), operation.message
        kind = summary.kind_of(operation.method or operation.visit.method)
        server, name = gate.scrubbed(operation.server_name), message and summary.resource_name(message)
        record = record_of(operation.visit, operation.caller, gate)
        record.log_type, record.endpoint = "mcp", f"/mcp/{server}/{kind.operation}"
        record.metadata = _metadata(server, kind.operation, kind.resource_type, gate.scrubbed(name) if name else None)
        if operation.method:
            record.metadata["mcp_method"] = gate.scrubbed(operation.method[:4096])
        return record

    async def _bodies(self, operation: Operation) -> Bodies | None:
        request, answer, gate = operation.message, operation.answer, self.gate_for(operation)
        if not (request and operation.opening and operation.opening.bodies):
            return None
        if not Capture(gate, operation.headers).is_sampled:
            return Bodies(sampled_out=True)
        if len(request.text) + len(answer.text if answer else b"") < OFF_THE_LOOP_FROM:
            return _masked(gate, request, answer)
        return await asyncio.to_thread(_masked, gate, request, answer)


def _masked(gate: Gate, request: Message, answer: Message | None) -> Bodies:
    try:
        result = gate.body(summary.result_summary(request, answer)) if answer else None
        return Bodies(gate.body(summary.arguments(request)), result)
    except Exception as bug:  # noqa: BLE001 - the operation keeps its reply and its record
        logger.error("The content of an MCP operation could not be kept:\n%s", stack_trace(bug))
        return Bodies(CAPTURE_FAILED, CAPTURE_FAILED)


def _metadata(server: str, name: str, resource_type: str | None, resource: str | None) -> dict[str, str | None]:
    return {
        "mcp_server": server,
        "mcp_operation": name,
        "mcp_resource_type": resource_type,
        "mcp_resource_name": resource,
    }


def _ending(operation: Operation, error: HttpError | None) -> tuple[int, Outcome, str | None]:
    """The status, the outcome and our own diagnosis. The server's words are content."""
    status, answer = operation.status or 200, operation.answer
    if error is not None and answer is None:
        outcome = failed_outcome(error.status)
        return error.status, "interrupted" if error.code == "interrupted" else outcome, error.message
    outcome = failed_outcome(status)
    if answer and answer.is_error:
        return status, outcome, f"The server answered with JSON-RPC error {answer.error_code or 'of no known code'}."
    if status >= 400:
        return status, outcome, f"The server answered with status {status}."
    if answer and summary.is_tool_failure(answer):
        return status, outcome, "The tool reported a failure."
    return status, "success", None


def _is_routine(operation: Operation, status: int, outcome: Outcome) -> bool:
    """Whether it is a step of the protocol that went as it should, which is no operation and gets no row."""
    if outcome == "success":
        return True
    if operation.status is None:
        return False
    if operation.method == "server/discover":
        return status in (200, 400, 404, 405)  # how a server of the older generation says so
    return operation.visit.method != "POST" and status == 405
