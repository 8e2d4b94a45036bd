"""A stored record as the log row that users see."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import msgspec

from counterfoil import money
from counterfoil.pricing.cost import Cost
from counterfoil.records.record import KEPT_FOR_GOOD, Attempt
from counterfoil.services.tool_content import as_metadata, as_raw, texts_of
from counterfoil.store.content import Absence, Content
from counterfoil.store.details import Details
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import JsonObject

StoredRow = Mapping[Any, Any]

_NO_BODIES = MappingProxyType({"request_body": None, "response_body": None})
_AS_STORED = (
    *("id", "request_id", "parent_request_id", "correlation_id", "trace_id", "session_id", "agent_id"),
    *("log_type", "method", "endpoint", "status_code", "outcome", "error_message", "response_time_ms", "ttft_ms"),
    *("user_identity", "api_key_name", "auth_method", "client_ip", "model", "provider"),
    *("prompt_tokens", "completion_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"),
    *("reasoning_tokens", "audio_input_tokens", "audio_output_tokens", "cost_source"),
    *("sequence_number", "content_hash", "previous_hash"),
)


def list_item(row: StoredRow, details: Details) -> JsonObject:
    counts = [count for count in (row["prompt_tokens"], row["completion_tokens"]) if count is not None]
    return {
        "timestamp": row["timestamp_us"] / 1_000_000,
        **{name: row[name] for name in _AS_STORED},
        "total_tokens": sum(counts) if counts else None,
        "cached_prompt_tokens": row["cache_read_input_tokens"],
        "cost_usd": money.to_usd(row["cost"]),
        "cache_savings_usd": money.to_usd(row["cache_savings"]),
        "notional_cost_usd": money.to_usd(row["notional_cost"]),
        "tags": jsontext.loads(row["tags"].encode()) if row["tags"] else [],
        "event_type": details.event and details.event.event_type,
        "action_category": details.event and details.event.action_category,
        "resource_type": details.event and details.event.resource_type,
        "resource_id": details.event and details.event.resource_id,
        "log_metadata": details.metadata if row["log_type"] in KEPT_FOR_GOOD else _call_metadata(details),
    }


def whole_row(row: StoredRow, details: Details, content: Content | Absence) -> JsonObject:
    item = list_item(row, details)
    bodies = _NO_BODIES if row["log_type"] in (*KEPT_FOR_GOOD, "judge") else shown_bodies(content)
    metadata = item["log_metadata"] | as_metadata(row["log_type"], content)
    if _is_providers_error(row, details):
        metadata["error_details"] = {
            "status_code": details.attempts[-1].status_code,
            "response_body": bodies["response_body"],
        }
    return {
        **item,
        "log_metadata": metadata,
        "user_agent": details.request_headers.get("user-agent"),
        "request_headers": details.request_headers,
        "response_headers": details.response_headers,
        **bodies,
        "error_stack_trace": details.error_stack_trace,
        "server_hostname": details.server_hostname,
        "service_name": "counterfoil",
        "service_version": details.service_version,
        "user_id": row["member_id"],
    }


def shown_bodies(content: Content | Absence) -> JsonObject:
    request, response = map(as_raw, texts_of(content))
    return {"request_body": request, "response_body": response}


def _is_providers_error(row: StoredRow, details: Details) -> bool:
    """Ours have a code."""
    was_answered = row["log_type"] == "endpoint" and details.attempts and details.attempts[-1].status_code
    return bool(was_answered and row["error_message"]) and "error_code" not in details.metadata


def _call_metadata(details: Details) -> JsonObject:
    last = details.attempts[-1] if details.attempts else None
    return {
        "provider_model_name": last and last.model,
        "provider_request_id": last and last.provider_request_id,
        "fallback_count": 0,
        "retry_count": 0,
        "attempts": [_attempt(attempt) for attempt in details.attempts],
        **details.metadata,
    }


def _attempt(attempt: Attempt) -> JsonObject:
    shown: JsonObject = msgspec.to_builtins(attempt)
    return shown | {"status_code": attempt.status_code, "cost": _cost(attempt.cost)}


def _cost(cost: Cost) -> JsonObject:
    lines = [
        {
            "bucket": line.bucket,
            "count": line.count,
            "usd_per_1m": money.to_usd(line.rate),
            "usd": None if line.rate is None else money.to_usd(line.amount),
            **({"side": line.side} if line.side else {}),
        }
        for line in cost.lines
    ]
    return {"usd": money.to_usd(cost.amount), "source": cost.source, "prices": cost.prices, "lines": lines}
