"""A finished span, and the attributes that tie it to its trace."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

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
