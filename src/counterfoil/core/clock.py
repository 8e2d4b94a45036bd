"""Timestamps, which are stored as microseconds since 1970."""

import time
from datetime import UTC, datetime, timedelta

HOUR_US = 3_600_000_000
DAY_US = 24 * HOUR_US
_EPOCH = datetime.fromtimestamp(0, UTC)


def now_us() -> int:
    return time.time_ns() // 1000


def to_us(moment: datetime) -> int:
    """Convert a datetime to microseconds since 1970. One with no time zone is taken as UTC."""
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - _EPOCH) // timedelta(microseconds=1)


def to_datetime(moment_us: int) -> datetime:
    return _EPOCH + timedelta(microseconds=moment_us)


def iso(moment_us: int | None) -> str | None:
    return None if moment_us is None else f"{to_datetime(moment_us):%Y-%m-%dT%H:%M:%SZ}"
