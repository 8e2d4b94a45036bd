"""What the head of any request says: who it claims to be, and which run it belongs to."""

import re
from collections.abc import Iterable, MutableMapping
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from counterfoil.core.clock import now_us
from counterfoil.core.errors import HttpError
from counterfoil.core.ids import new_ulid, trace_id_for
from counterfoil.gateway.address import Networks, client_address
from counterfoil.records.record import Labels

Scope = MutableMapping[str, Any]
RawHeaders = list[tuple[bytes, bytes]]

MAX_LABEL = 256
KEY_HEADERS = ("x-counterfoil-key", "authorization", "x-api-key")
SESSION_HEADERS = ("x-claude-code-session-id", "session-id", "session_id")
AGENT_HEADERS = ("x-claude-code-agent-id", "x-openai-subagent")
TRACE_HEADERS = ("x-langfuse-trace-id", "x-trace-id")
_ECHOED = frozenset({"x-correlation-id", *SESSION_HEADERS, *AGENT_HEADERS})
_TRACE_ID = re.compile(r"(?!0{32})[0-9a-f]{32}")


@dataclass(slots=True)
class RequestInfo:
    request_id: str
    timestamp_us: int
    method: str
    path: str
    query: str
    headers: dict[str, str]
    client_ip: str | None
    labels: Labels
    run_id: str  # the correlation id that it sent, else its agent's session, else ""
    reply_headers: RawHeaders  # ours, for whatever reply it gets
    fault: HttpError | None = None
    credential: str | None = None  # the one that was accepted
    lease: str | None = None  # its hash, if that credential was a trial's
    route: str | None = None  # if it is no model call: the path, with placeholders for its names
    budget_headers: RawHeaders = field(default_factory=list)
    otel_trace_id: str | None = None  # the trace of its HTTP server span, if it has one

    def join_trial(self, lease: str, correlation_id: str, job_id: str, trial_id: str) -> None:
        """A trial's key settles which run the call belongs to, whatever its agent says."""
        agent_id = f"{trial_id}/{self.labels.agent_id}" if self.labels.agent_id else trial_id
        self.lease, self.labels = lease, replace(self.labels, session_id=job_id, agent_id=agent_id)
        self.correlate(correlation_id)

    def correlate(self, correlation_id: str) -> None:
        """Puts it under the id of a run that it continues."""
        trace_id = trace_id_for(correlation_id)
        self.run_id, self.labels = (
            correlation_id,
            replace(self.labels, correlation_id=correlation_id, trace_id=trace_id),
        )
        ours = {b"x-correlation-id": correlation_id.encode()} | {
            name.encode(): trace_id.encode() for name in TRACE_HEADERS
        }
        self.reply_headers[:] = [(name, ours.get(name, value)) for name, value in self.reply_headers]

    def logins(self) -> dict[str, str]:
        """The headers with a credential that is not for us."""
        ours = self.credential or "\0"
        return {name: value for name in KEY_HEADERS[1:] if (value := self.headers.get(name)) and ours not in value}

    def credentials(self) -> list[str]:
        """Every key that it offers. Claude Code may send a second one that is meant for Anthropic."""
        values = [self.headers[name] for name in KEY_HEADERS if name in self.headers]
        return [(value[7:] if value[:7].lower() == "bearer " else value).strip() for value in values]


def read_request_info(scope: Scope, trusted_proxies: Networks) -> RequestInfo:
    headers = decode_headers(scope["headers"])
    request_id = new_ulid()
    reply_headers = [(b"x-request-id", request_id.encode())]
    given, fault = {}, None
    for name in _ECHOED.intersection(headers):
        if len(headers[name]) > MAX_LABEL:
            fault = HttpError(400, "invalid_header", f"`{name}` may be up to {MAX_LABEL} characters.", param=name)
        elif headers[name]:
            given[name] = headers[name]
            reply_headers.append((name.encode(), headers[name].encode()))
    run_id = _first(given, ("x-correlation-id", *SESSION_HEADERS)) or ""
    if "x-correlation-id" not in given:
        given["x-correlation-id"] = request_id
        reply_headers.append((b"x-correlation-id", request_id.encode()))

    correlation_id = given["x-correlation-id"]
    trace_id = (_first(headers, TRACE_HEADERS) or "").lower()
    if not _TRACE_ID.fullmatch(trace_id):
        trace_id = trace_id_for(correlation_id)
    reply_headers += (b"x-trace-id", trace_id.encode()), (b"x-langfuse-trace-id", trace_id.encode())
    return RequestInfo(
        request_id,
        now_us(),
        scope["method"],
        scope["path"],
        scope["query_string"].decode("latin-1"),
        headers,
        client_address(
            scope["client"][0] if scope["client"] else None, headers.get("x-forwarded-for"), trusted_proxies
        ),
        Labels(correlation_id, trace_id, _first(given, SESSION_HEADERS), _agent_id(given, headers)),
        run_id,
        reply_headers,
        fault,
    )


def decode_headers(raw: Iterable[tuple[bytes, bytes]]) -> dict[str, str]:
    """Repeated headers are joined by commas, which means the same in HTTP."""
    headers: dict[str, str] = {}
    for raw_name, raw_value in raw:
        name, value = raw_name.decode("latin-1"), raw_value.decode(errors="backslashreplace")
        headers[name] = f"{headers[name]}, {value}" if name in headers else value
    return headers


def _agent_id(given: dict[str, str], headers: dict[str, str]) -> str | None:
    """Codex's header names only the kind of sub-agent. Its thread tells one from another."""
    if "x-openai-subagent" in given and "thread-id" in headers:
        return headers["thread-id"]
    return _first(given, AGENT_HEADERS)


def _first(headers: dict[str, str], names: tuple[str, ...]) -> str | None:
    for name in names:
        if name in headers:
            return headers[name]
    return None
