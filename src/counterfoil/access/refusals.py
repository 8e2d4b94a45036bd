"""Records those who are turned away. Each kind of refusal has its own allowance of rows, so none crowds out another."""

from collections import defaultdict
from typing import Literal

from counterfoil.access.audit import Scribe
from counterfoil.errors import HttpError, Rejection
from counterfoil.gateway.ports import Sink
from counterfoil.gateway.recorder import record_of
from counterfoil.gateway.rejections import Rejections
from counterfoil.gateway.visit import Visit
from counterfoil.records.gate import Gate, LiveGate
from counterfoil.records.record import Caller, Event

_OPERATIONS_PER_WINDOW = 10


class Refusals:
    def __init__(self, gate: LiveGate, sink: Sink) -> None:
        self._gate = gate
        self._by_kind: defaultdict[str, Rejections] = defaultdict(lambda: Rejections(sink))

    def of_key(self, visit: Visit, caller: Caller, refusal: Rejection) -> Rejection:
        is_model_call = visit.route is None
        if not (is_model_call and caller.key_id):
            return self._unrecognised("model keys" if is_model_call else "api keys", visit, caller, refusal)
        record = record_of(visit, caller, self._gate_for(visit))
        record.status_code, record.outcome, record.error_message = refusal.status, "failure", refusal.message
        record.metadata = {"error_code": refusal.code}
        if visit.path.startswith("/servers/"):
            record.log_type = "mcp"
        self._by_kind["lapsed keys"].note(record)
        return refusal

    def of_password(self, visit: Visit, refusal: Rejection) -> Rejection:
        """The name stays out of the row: people type their password there."""
        return self._unrecognised("passwords", visit, Caller(auth_method="password"), refusal)

    def of_operation(self, visit: Visit, caller: Caller, error: HttpError) -> None:
        """The error's message stays out of the row, since it may quote the request."""
        event = Event("authorization" if error.status == 403 else "admin_operation", _action_of(visit.method))
        message = f"The request was refused: {error.code.replace('_', ' ')}."
        record = Scribe(self._gate_for(visit), visit).refused(caller, event, error, message)
        self._by_kind["operations"].note(record, _OPERATIONS_PER_WINDOW)

    def close(self) -> None:
        for rejections in self._by_kind.values():
            rejections.close()

    def _unrecognised(self, kind: str, visit: Visit, caller: Caller, refusal: Rejection) -> Rejection:
        event = Event("authentication", "execute")
        self._by_kind[kind].note(Scribe(self._gate_for(visit), visit).refused(caller, event, refusal, refusal.message))
        return refusal

    def _gate_for(self, visit: Visit) -> Gate:
        return self._gate.current.knowing(*visit.credentials())


def _action_of(method: str) -> Literal["read", "update", "delete", "execute"]:
    match method:
        case "GET":
            return "read"
        case "PUT" | "PATCH":
            return "update"
        case "DELETE":
            return "delete"
    return "execute"
