"""What the audit chain hashes of a stored row."""

from collections.abc import Sequence
from typing import Any

from counterfoil import money
from counterfoil.ledger import chain
from counterfoil.store.details import Details
from counterfoil.store.schema import request_logs, usage_records


def content_hash(usage_row: Sequence[object], log_row: Sequence[object], details: Details) -> str:
    """Each field has the value that the API shows. An audit row has no tokens and no bodies."""
    row: dict[str, Any] = dict(zip(usage_records.c.keys(), usage_row, strict=True))
    row |= zip(request_logs.c.keys(), log_row, strict=False)
    event = details.event
    return chain.content_hash(
        {
            **row,
            **dict.fromkeys(("total_tokens", "request_body", "response_body")),
            **{
                name: getattr(event, name, None)
                for name in ("event_type", "action_category", "resource_type", "resource_id")
            },
            **{name: getattr(details, name) for name in ("server_hostname", "request_headers", "response_headers")},
            "user_id": row["member_id"],
            "user_agent": details.request_headers.get("user-agent"),
            "service_name": "counterfoil",
            "timestamp": row["timestamp_us"] / 1_000_000,
            "cost_usd": money.to_usd(row["cost"]),
            "cache_savings_usd": money.to_usd(row["cache_savings"]),
            "cached_prompt_tokens": row["cache_read_input_tokens"],
        }
    )
