"""JSON in the one spelling that hashes are made of: sorted keys, no spaces and only ASCII.

Comparing texts.
"""

import json
from bisect import bisect_left

_encode = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode


def canonical(value: object) -> bytes:
    return _encode(value).encode()


def common_prefix_length(one: str, other: str) -> int:
    """The length of the start that they have in common."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda last: not other.startswith(one[: last + 1]))
