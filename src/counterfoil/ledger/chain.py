"""The hash chain of the audit log. The algorithm is fixed, so that others can recompute it from the API's rows."""

from collections.abc import Mapping
from hashlib import sha256

import msgspec

GENESIS = "GENESIS"
HASHED_FIELDS = (
    *("user_identity", "user_id", "client_ip", "user_agent", "session_id", "auth_method", "api_key_name"),
    *("server_hostname", "service_name", "timestamp", "endpoint", "method", "status_code", "response_time_ms"),
    *("ttft_ms", "event_type", "action_category", "resource_type", "resource_id", "outcome", "error_message"),
    *("model", "provider", "cost_usd", "prompt_tokens", "completion_tokens", "total_tokens"),
    *("cache_creation_input_tokens", "cache_read_input_tokens", "cached_prompt_tokens", "cache_savings_usd"),
    *("request_headers", "request_body", "response_headers", "response_body"),
)


def content_hash(row: Mapping[str, object]) -> str:
    return sha256(msgspec.json.encode({name: row[name] for name in HASHED_FIELDS}, order="sorted")).hexdigest()


def link_hash(sequence: int, content: str, previous: str) -> str:
    return sha256(f"{sequence}:{content}:{previous}".encode()).hexdigest()
