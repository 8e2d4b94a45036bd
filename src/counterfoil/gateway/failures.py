"""What went wrong with an attempt, and whether another may go better."""

import time
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import NamedTuple

from counterfoil.core.errors import HttpError
from counterfoil.gateway.call import Call

_PASSING_STATUSES = frozenset({408, 429, 500, 502, 503, 504, 529})


class Failure(NamedTuple):
    error_type: str
    message: str  # in our own words
    status: int | None = None  # the provider's
    retryable: bool = False  # so that the same provider is worth asking again
    is_outage: bool = False  # and no fault of this one request
    wait_seconds: float | None = None  # that the provider asks for


def failure_of(call: Call, error: HttpError | None) -> Failure | None:
    status = call.provider_status
    if error is not None:
        # Waiting out a second silence would take as long again, and nonsense comes back the same.
        was_silent = error.code == "provider_timeout" and call.outbound is not None and call.outbound.left
        retryable = not was_silent and error.code != "provider_bad_reply"
        return Failure(error.code, error.message, status, retryable, is_outage=True)
    if status is not None and status >= 400:
        return _refusal(call, status)
    if call.meter.failed and call.endpoint.billed:
        return Failure("provider_error", f"The provider reported an error inside a reply with status {status}.", status)
    return None


def _refusal(call: Call, status: int) -> Failure:
    headers = dict(call.reply_headers)
    advice, is_passing = headers.get(b"x-should-retry"), status in _PASSING_STATUSES
    kind = "rate_limited" if status == 429 else "server_error" if status >= 500 else "request_refused"
    is_own_limit = status == 429 and call.is_notional  # of this caller's subscription
    return Failure(
        kind,
        f"The provider answered with status {status}.",
        status,
        retryable=advice == b"true" or (is_passing and advice != b"false"),
        is_outage=is_passing and not is_own_limit,
        wait_seconds=_asked_wait(headers),
    )


def _asked_wait(headers: dict[bytes, bytes]) -> float | None:
    for name, per_second in ((b"retry-after-ms", 1000), (b"retry-after", 1)):
        with suppress(KeyError, ValueError):
            if (seconds := float(headers[name]) / per_second) >= 0:
                return seconds
    with suppress(KeyError, ValueError, OverflowError):
        return max(parsedate_to_datetime(headers[b"retry-after"].decode()).timestamp() - time.time(), 0)
    return None
