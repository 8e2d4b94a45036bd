"""A finished span, and the attributes that tie it to its trace.

The HTTP server span of a request, in the trace that its `traceparent` header names (W3C Trace Context).

The spans of one trial of an agent run, made after it has ended.
"""

import hashlib
import random
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from counterfoil.core.ids import trace_id_for
from counterfoil.wire.jsontext import as_json

Value = str | bool | int | float | tuple[str, ...] | None  # None is left out
Attributes = dict[str, Value]

_MAX_TRACE_FIELD = 200  # Langfuse's limit


@dataclass(slots=True)
class Span:
    name: str
    trace_id: str
    span_id: str
    parent_id: str | None
    started_us: int
    finished_us: int
    attributes: Attributes
    kind: Literal["internal", "server", "client"] = "internal"
    error: str | None = None


def span_id_for(*names: str) -> str:
    """Derived, so that a span which is sent twice is still one span."""
    return hashlib.sha256("\0".join(names).encode(errors="replace")).hexdigest()[:16]


def of_the_trace(
    name: str, user: str | None, session: str | None, correlation_id: str, otel_trace_id: str | None
) -> Attributes:
    """Langfuse wants these on every span."""
    return {
        "langfuse.trace.name": name[:_MAX_TRACE_FIELD],
        "user.id": user,
        "session.id": session and session[:_MAX_TRACE_FIELD],
        "correlation_id": correlation_id,
        "langfuse.trace.metadata.correlation_id": correlation_id,
        "langfuse.trace.metadata.otel_trace_id": otel_trace_id,
    }


def observation(kind: str, metadata: Mapping[str, object], error: str | None = None) -> Attributes:
    attributes: Attributes = {"langfuse.observation.type": kind}
    for name, value in metadata.items():
        if value is not None:
            attributes[f"langfuse.observation.metadata.{name}"] = value if isinstance(value, str) else as_json(value)
    if error is not None:
        attributes |= {"langfuse.observation.level": "ERROR", "langfuse.observation.status_message": error}
    return attributes


def as_root() -> Attributes:
    return {"langfuse.internal.as_root": True, "langfuse.internal.is_app_root": True}


_TRACEPARENT = re.compile(
    r"(?!ff)(?P<version>[0-9a-f]{2})-(?!0{32})(?P<trace>[0-9a-f]{32})-(?!0{16})(?P<parent>[0-9a-f]{16})"
    r"-(?P<flags>[0-9a-f]{2})(?P<more>-.*)?"
)


class Parent(NamedTuple):
    trace_id: str
    span_id: str | None


class RequestSummary(NamedTuple):
    """A request that has ended. Its path and query are left out, since either may hold a secret."""

    request_id: str
    correlation_id: str
    method: str
    route: str | None
    status: int
    client_ip: str | None
    started_us: int
    finished_us: int

    @property
    def name(self) -> str:
        return f"{self.method} {self.route}" if self.route else self.method


def parse_traceparent(traceparent: str) -> Parent | None:
    """None if the caller has chosen not to record this trace. A header that is not valid starts a new one."""
    found = _TRACEPARENT.fullmatch(traceparent)
    if not found or (found["version"] == "00" and found["more"]):
        return Parent(f"{random.getrandbits(128):032x}", None)
    return Parent(found["trace"], found["parent"]) if int(found["flags"], 16) & 1 else None


def request_spans(served: RequestSummary, parent: Parent) -> list[Span]:
    error = str(served.status) if served.status >= 500 else None
    attributes: Attributes = {
        "http.request.method": served.method,
        "http.route": served.route,
        "http.response.status_code": served.status,
        "client.address": served.client_ip,
        "error.type": error,
        "correlation_id": served.correlation_id,
        "request_id": served.request_id,
    }
    span_id, times = span_id_for(served.request_id, "server"), (served.started_us, served.finished_us)
    return [Span(served.name, parent.trace_id, span_id, parent.span_id, *times, attributes, "server", error)]


@dataclass(frozen=True)
class TrialTrace:
    job_id: str
    correlation_id: str
    member_id: int
    member_name: str
    otel_trace_id: str | None  # of the request that submitted the job
    trial_id: str
    agent: str
    task: str
    model: str | None
    started_us: int
    finished_us: int
    phases: Mapping[str, tuple[int, int]]  # when each began and ended
    reward: float | None
    error_type: str | None


def trial_spans(trial: TrialTrace, label: Callable[[str | None], str | None]) -> list[Span]:
    """`label` is the privacy gate's."""
    trace_id, span_id = trace_id_for(trial.correlation_id), span_id_for(trial.job_id, trial.trial_id)
    correlation_id, agent, error = label(trial.correlation_id) or "", label(trial.agent), label(trial.error_type)
    shared = of_the_trace(correlation_id, trial.member_name, trial.job_id, correlation_id, trial.otel_trace_id)
    facts = {
        "job_id": trial.job_id,
        "trial_id": label(trial.trial_id),
        "agent": agent,
        "task": label(trial.task),
        "model": label(trial.model),
        "reward": trial.reward,
    }
    attributes = shared | as_root() | observation("agent", facts, error)
    attributes |= {f"harbor.{name}": value for name, value in facts.items()}
    attributes |= {"gen_ai.operation.name": "invoke_agent", "gen_ai.agent.name": agent, "error.type": error}
    whole = Span("harbor.trial", trace_id, span_id, None, trial.started_us, trial.finished_us, attributes, error=error)
    of_a_phase = shared | observation("span", {})
    return [
        whole,
        *(
            Span(f"harbor.phase.{name}", trace_id, span_id_for(span_id, name), span_id, *times, of_a_phase)
            for name, times in trial.phases.items()
        ),
    ]
