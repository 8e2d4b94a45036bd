"""Validates a record's fields as the backend does, because one bad value would make it refuse a whole batch."""

import json
import re
from collections.abc import Callable, Mapping
from typing import Any

MAX_TOKENS = 10_000_000
MAX_VALUE = 256
MAX_ITEMS = 64
MAX_ITEM = 128  # characters kept of a name in a list
USAGE_KEYS = ("prompt_tokens", "completion_tokens", "total_tokens", "input_tokens", "output_tokens")
DECISIONS = (
    "allowed",
    "blocked",
    "blocked_by_org_policy",
    "redacted",
    "response_flagged",
    "blocked_response",
    "response_truncated",
)
# The backend also knows client_seq_gap, which only the backend may add.
METADATA_KEYS = (
    *("request_id", "trace_id", "session_id", "provider", "model", "id", "usage", "choice_count", "tool_names"),
    *("retrieval_refs", "decision", "blocked_reason", "policy_rules", "ruleset_version", "ruleset_hash"),
    *("policy_tag_raw", "system_id"),
)
_WORD = (r"[a-z0-9_]{1,32}", "1 to 32 of a-z, 0-9 and _")
_FORMATS = {
    "agent": (r"[A-Za-z0-9 _.:/()+-]{1,128}", "1 to 128 of A-Z, a-z, 0-9, space and _ . - : / ( ) +"),
    "client_id": (r"[A-Za-z0-9_.:-]{1,128}", "1 to 128 of A-Z, a-z, 0-9 and _ . : -"),
    "event_type": _WORD,
    "policy": _WORD,
    "policy_tag_raw": (r"[A-Za-z0-9 _-]{1,64}", "1 to 64 of A-Z, a-z, 0-9, space, _ and -"),
    "system_id": (r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}", "a UUID with hyphens"),
}


def is_valid(field: str, value: object) -> bool:
    return isinstance(value, str) and re.fullmatch(_FORMATS[field][0], value) is not None


def validate(field: str, value: str) -> str:
    if not is_valid(field, value):
        raise ValueError(f"{field} must be {_FORMATS[field][1]}")
    return value


def system_id(value: object) -> str:
    return validate("system_id", str(value).strip().lower())


def normalize_tag(text: str) -> str:
    """Return a tag as it is sent: ` Hipaa-Basic` becomes `hipaa_basic`."""
    return text.strip().lower().replace(" ", "_").replace("-", "_")


def policy_tag(text: object) -> str:
    return validate("policy", normalize_tag(text) if isinstance(text, str) else "")


def filter_metadata(metadata: Mapping[str, Any], tag: str, warn: Callable[[str], None]) -> dict[str, Any]:
    """Return the entries that the backend accepts. Warn of each other key, without showing its value."""
    accepted = {}
    for key, value in metadata.items():
        if key not in METADATA_KEYS:
            warn(f"the metadata key {key!r:.64} was dropped: it is not one that a record may carry")
        elif _within_limits(value) and _is_valid_for_key(key, value, tag):
            accepted[key] = value
        elif value is not None:
            warn(f"the metadata key {key!r} was dropped: its value is too long, or not of the kind that the key takes")
    return accepted


def _within_limits(value: object) -> bool:
    items = value if isinstance(value, list | tuple) else [value]
    if value is None or len(items) > MAX_ITEMS:
        return False
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False).encode()
    except (TypeError, ValueError, RecursionError):
        return False
    return b"\\u0000" not in text and all(len(str(item)) <= MAX_VALUE for item in items)


def _is_valid_for_key(key: str, value: Any, tag: str) -> bool:
    match key:
        case "system_id":
            return is_valid(key, value)
        case "policy_tag_raw":
            return is_valid(key, value) and normalize_tag(value) == tag
        case "decision":
            return value in DECISIONS
        case "policy_rules":
            return isinstance(value, list | tuple) and all(isinstance(rule, str) for rule in value)
        case "usage":
            return isinstance(value, dict) and all(name in USAGE_KEYS and type(n) is int for name, n in value.items())
    return True
