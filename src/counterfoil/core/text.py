"""Text helpers: canonical JSON and common prefixes."""

import json
from bisect import bisect_left

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def canonical(value: object) -> bytes:
    """Encode JSON in the one form that is hashed: sorted keys, no spaces and only ASCII."""
    return _encode(value).encode()


def common_prefix_length(one: str, other: str) -> int:
    return bisect_left(range(min(len(one), len(other))), True, key=lambda last: not other.startswith(one[: last + 1]))
