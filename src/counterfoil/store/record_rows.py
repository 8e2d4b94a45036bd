"""A record as the rows that store it."""

from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

from counterfoil import __version__
from counterfoil.records.record import Caller, Labels, Record
from counterfoil.store.details import Details
from counterfoil.store.kinds import Kind
from counterfoil.store.rows import Row
from counterfoil.store.schema import request_logs, usage_records
from counterfoil.usage import Usage


def as_if_stored(number: int, record: Record) -> dict[str, Any]:
    """By the names of the columns."""
    usage = zip(usage_records.c.keys(), usage_row(number, record, Kind.of(record), 0), strict=True)
    return dict(usage) | dict(zip_longest(request_logs.c.keys(), log_row(number, record, 0, b"")))


def record_from(row: Mapping[Any, Any], details: Details) -> Record:
    """Without its caller and its bodies."""
    return Record(
        caller=Caller(),
        labels=Labels(row["correlation_id"], row["trace_id"], row["session_id"], row["agent_id"]),
        attempts=details.attempts,
        metadata=details.metadata,
        response_headers=details.response_headers,
        **{name: row[name] for name in Record.__struct_fields__ if name in row},
    )


def usage_row(number: int, record: Record, kind: Kind, kind_id: int) -> Row:
    caller, labels, usage, cost = record.caller, record.labels, record.usage or Usage(), record.cost
    return (
        number,
        record.request_id,
        record.timestamp_us,
        record.log_type,
        caller.workspace_id,
        caller.member_id,
        caller.key_id or None,
        kind.tags,
        labels.correlation_id,
        labels.session_id,
        labels.agent_id,
        record.model,
        record.provider,
        record.status_code,
        record.outcome,
        _as_read_back(record.response_time_ms),
        _as_read_back(record.ttft_ms),
        usage.prompt_tokens,
        usage.completion_tokens,
        usage.cache_read_tokens,
        usage.cache_write_tokens,
        usage.reasoning_tokens,
        usage.audio_input_tokens,
        usage.audio_output_tokens,
        cost.amount,
        cost.source,
        cost.cache_savings,
        record.attempts[-1].provider_request_id if record.attempts else None,
        kind_id,
        cost.notional,
    )


def _as_read_back(number: float | None) -> float | None:
    """A leaf hashes the text of a value, and 0 or -0.0 would come back as 0.0."""
    return None if number is None else number + 0.0


def log_row(number: int, record: Record, kind_id: int, details: bytes) -> Row:
    return (
        number,
        record.method,
        record.endpoint,
        record.caller.member_name,
        record.caller.key_name,
        record.caller.auth_method,
        record.client_ip,
        record.labels.trace_id,
        record.parent_request_id,
        record.error_message,
        details,
        record.timestamp_us,
        kind_id,
    )


def details_of(record: Record, host: str) -> Details:
    return Details(
        host,
        __version__,
        record.attempts,
        record.metadata,
        record.request_headers,
        record.response_headers,
        record.error_stack_trace,
        record.event,
    )
