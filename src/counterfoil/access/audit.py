"""Makes the records of the audit log. They are never erased, so they take only what is known to be harmless."""

from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, Literal

from msgspec.structs import replace

from counterfoil.clock import now_us
from counterfoil.errors import HttpError
from counterfoil.gateway.visit import KEY_HEADERS, Visit
from counterfoil.ids import new_ulid, trace_id_for
from counterfoil.records.gate import Gate
from counterfoil.records.masking import HIDDEN
from counterfoil.records.record import Caller, Event, Labels, Record, failed_outcome

Verb = Literal[
    "create", "update", "rotate", "reset_budget", "stop", "resume", "revoke", "log_in", "log_out", "change_password",
    "reveal_key", "export", "sweep", "clean_up", "erase", "purge", "load", "retire", "submit", "cancel", "publish",
    "release",
]  # fmt: skip

_EVENTS = MappingProxyType(
    {
        "create": Event("admin_operation", "create"),
        **dict.fromkeys(("update", "rotate", "reset_budget", "stop", "resume"), Event("admin_operation", "update")),
        **dict.fromkeys(("revoke", "retire", "release"), Event("admin_operation", "delete")),
        **dict.fromkeys(("log_in", "log_out"), Event("authentication", "execute")),
        "change_password": Event("authentication", "update"),
        **dict.fromkeys(("reveal_key", "export"), Event("data_access", "read")),
        **dict.fromkeys(("sweep", "clean_up", "erase", "purge"), Event("data_modification", "delete")),
        **dict.fromkeys(("submit", "cancel"), Event("data_modification", "execute")),
        "publish": Event("system_event", "create"),
        "load": Event("system_event", "update"),
    }
)
_SHOWN_HEADERS = frozenset(
    {*KEY_HEADERS, "host", "user-agent", "accept", "content-type", "content-length", "origin", "x-forwarded-for"}
)
_MAX_HEADERS = 40


@dataclass(frozen=True)
class Scribe:
    """For one request, or with no visit for the server or a command."""

    gate: Gate
    visit: Visit | None = None
    status: int = 200  # that the request gets if it succeeds

    def done(self, caller: Caller, resource: str, verb: Verb, name: str | None, details: dict[str, Any]) -> Record:
        operation = f"{resource}.{verb}"
        event = replace(_EVENTS[verb], resource_type=resource, resource_id=self._scrubbed(name))
        record = self._record(caller, event, self.visit.path if self.visit else operation)
        record.metadata = {"operation": operation, **self._scrubbed(details)}
        return record

    def refused(self, caller: Caller, event: Event, error: HttpError, message: str) -> Record:
        """Gives the route in place of the path: who gets a name wrong may have put a key there."""
        assert self.visit is not None
        record = self._record(caller, event, self.visit.route or self.visit.path)
        record.status_code, record.outcome = error.status, failed_outcome(error.status)
        record.error_message, record.metadata = message, {"error_code": error.code}
        return record

    def _record(self, caller: Caller, event: Event, endpoint: str) -> Record:
        visit, clean = self.visit, self._scrubbed
        request_id = visit.request_id if visit else new_ulid()
        labels = visit.labels if visit else Labels(request_id, trace_id_for(request_id))
        return Record(
            request_id=request_id,
            timestamp_us=visit.timestamp_us if visit else now_us(),
            log_type="audit",
            caller=replace(caller, member_name=clean(caller.member_name), key_name=clean(caller.key_name), tags=()),
            labels=Labels(clean(labels.correlation_id), labels.trace_id, clean(labels.session_id)),
            method=visit.method if visit else "LOCAL",
            endpoint=clean(endpoint),
            client_ip=visit.client_ip if visit else None,
            status_code=self.status,
            outcome="success",
            event=event,
            request_headers=self._headers(visit) if visit else {},
        )

    def _headers(self, visit: Visit) -> dict[str, str]:
        shown = self.gate.headers({name: value for name, value in visit.headers.items() if name in _SHOWN_HEADERS})
        others = [name for name in visit.headers if name not in _SHOWN_HEADERS][:_MAX_HEADERS]
        headers: dict[str, str] = self._scrubbed(dict.fromkeys(others, HIDDEN) | shown)
        return headers

    def _scrubbed(self, value: Any) -> Any:
        match value:
            case str():
                return self.gate.scrubbed(value)
            case dict():
                return {self._scrubbed(name): self._scrubbed(each) for name, each in value.items()}
            case list() | tuple():
                return list(map(self._scrubbed, value))
        return value
