"""Turns a search into its record, through the gate and into the sink."""

import time
from collections.abc import Sequence

from msgspec.structs import replace

from counterfoil.clock import now_us
from counterfoil.errors import HttpError
from counterfoil.gateway.call import Call
from counterfoil.gateway.ports import Sink
from counterfoil.gateway.recorder import ROOM_WITHOUT_BODIES, record_of
from counterfoil.records.gate import Gate, LiveGate
from counterfoil.records.record import Bodies, failed_outcome
from counterfoil.wire import jsontext
from counterfoil.wire.search.lookup import Result

_ROOM_FOR_RESULTS = 1 << 20


class Row:
    """Writes the record that stands if the process dies. No backend may be asked before this."""

    def __init__(self, gate: LiveGate, sink: Sink, call: Call, backend: str, use: int, max_uses: int) -> None:
        self._live_gate = gate
        self._sink = sink
        self._call = call
        self._started = time.monotonic()
        self._opening = replace(
            record_of(call.visit, call.caller, self._gate),
            request_id=f"{call.visit.request_id}:search-{use}",
            parent_request_id=call.visit.request_id,
            timestamp_us=now_us(),
            log_type="web_search",
            endpoint="/tools/web_search",
            request_headers={},
            metadata={
                "web_search_status": "error",
                "web_search_result_count": 0,
                "web_search_provider": backend,
                "web_search_max_uses": max_uses,
                "web_search_current_use": use,
            },
        )
        sink.begin(self._opening, ROOM_WITHOUT_BODIES + (_ROOM_FOR_RESULTS if self._opening.bodies else 0))

    def end(self, query: str, results: Sequence[Result], error: HttpError | None) -> None:
        record = replace(self._opening, status_code=200, outcome="success", error_message=None)
        record.metadata = record.metadata | {
            "web_search_status": _status(error),
            "web_search_result_count": len(results),
        }
        if error is not None:
            record.status_code, record.error_message = error.status, self._gate.text(error.message)
            record.outcome = failed_outcome(error.status)
            record.metadata["error_code"] = error.code
        record.response_time_ms = round((time.monotonic() - self._started) * 1000, 2)
        record.bodies = self._bodies(query, results)
        self._sink.end(record)

    @property
    def _gate(self) -> Gate:
        return self._live_gate.current.knowing(*self._call.secrets)

    def _bodies(self, query: str, results: Sequence[Result]) -> Bodies | None:
        """Kept if those of its call are, so that sampling keeps all of a call or none of it."""
        gate, capture = self._gate, self._call.capture
        if capture is None or self._opening.bodies is None or not gate.settings.log_input_output:
            return None
        if not capture.is_sampled:
            return Bodies(sampled_out=True)
        return Bodies(gate.body(jsontext.dumps(query)), gate.body(jsontext.dumps(results)))


def _status(error: HttpError | None) -> str:
    if error is None:
        return "success"
    return {"search_rate_limited": "rate_limited", "max_uses_exceeded": "max_uses_exceeded"}.get(error.code, "error")
