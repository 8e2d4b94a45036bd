"""Request ids and trace ids."""

import hashlib
import random
import time

ULID_LENGTH = 26
DEFAULT_WORKSPACE_NAME = "default"
_CROCKFORD = "0123456789ABCDEFGHJKMNPQRSTVWXYZ"
_PAIRS = tuple(first + second for first in _CROCKFORD for second in _CROCKFORD)
_DIGIT_OF_BYTE = _CROCKFORD.encode() * 8


def new_ulid() -> str:
    """Return a ULID: 48 bits of milliseconds and 80 random bits in Crockford's base 32. It is unique but not secret."""
    now = time.time_ns() // 1_000_000
    moment = "".join([_PAIRS[now >> shift & 1023] for shift in (40, 30, 20, 10, 0)])
    return moment + random.randbytes(16).translate(_DIGIT_OF_BYTE).decode()


def trace_id_for(correlation_id: str, workspace: str = DEFAULT_WORKSPACE_NAME) -> str:
    """Return the trace id that Langfuse derives from the same seed. Each workspace has its own for a run's name."""
    seed = correlation_id if workspace == DEFAULT_WORKSPACE_NAME else f"{workspace}/{correlation_id}"
    return hashlib.sha256(seed.encode()).hexdigest()[:32]
