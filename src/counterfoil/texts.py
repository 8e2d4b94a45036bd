"""Comparing texts."""

from bisect import bisect_left


def shared_start(one: str, other: str) -> int:
    """The length of the start that they have in common."""
    return bisect_left(range(min(len(one), len(other))), True, key=lambda last: not other.startswith(one[: last + 1]))
