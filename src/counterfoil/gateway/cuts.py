"""What a provider can have done unseen when a response is cut short, and so whether to hang up on it or read on."""

import math
import time

from counterfoil.gateway.types import ObservedResponse, PreparedAttempt
from counterfoil.wire.input_bound import UNBOUNDED, names_stored_input
from counterfoil.wire.request import ModelRequest

_MIN_BYTES_PER_TOKEN = 2  # of output, averaged over a response
_TOKENS_IN_FLIGHT = 64  # written but not yet received when a connection closes
_SMALL_INPUT_TOKENS = 4096
_BACKLOG_BYTES = 16 << 10  # more than a model writes between two checks


def can_hang_up(attempt: PreparedAttempt, response: ObservedResponse) -> bool:
    """Tell whether closing the connection now would leave the cost known, or within a close bound.

    If not, reading the rest of the response is the only way to learn what the provider bills.
    """
    meter, request = response.meter, attempt.request
    if request is None or meter.usage_is_final or meter.ended or meter.failed:
        return True
    if meter.complete or not request.is_stream:
        return False  # the work is done or will be, and its count is on the way
    if meter.in_background or attempt.target.provider.profile.cost_lookup_path:
        return bool(meter.response_id)  # by which the provider can be asked later
    if not _has_caught_up(response):
        return False
    if not (meter.usage and meter.usage.prompt_tokens):
        # Input that was never counted is charged at its upper bound, which must not dwarf the cost of the output.
        small = max(meter.output_chars, _SMALL_INPUT_TOKENS)
        if len(request.body) > small or _most_input(attempt, request) > small:
            return False
    return _stops_at_hang_up(attempt, request, response) and not _has_further_work(attempt, request)


def most_tokens(attempt: PreparedAttempt, request: ModelRequest, response: ObservedResponse) -> tuple[int, int] | None:
    """Return the most input and output tokens of a response that was cut, or None if only its limits bound them."""
    meter = response.meter
    has_shown_all = meter.complete and not _hides_output(attempt, response)
    has_stopped = meter.failed or has_shown_all or _stops_at_hang_up(attempt, request, response)
    prompt = (meter.usage and meter.usage.prompt_tokens) or _most_input(attempt, request)
    if not has_stopped or prompt >= UNBOUNDED or _has_further_work(attempt, request):
        return None
    tokens = max(meter.output_deltas, meter.output_chars // _MIN_BYTES_PER_TOKEN)
    if _hides_output(attempt, response):
        speed = attempt.model_profile.max_tokens_per_second * attempt.endpoint.protocol.output_limit.count_outputs(
            request
        )
        tokens += int((time.monotonic() - response.sent_at) * speed)
    return prompt, tokens + _TOKENS_IN_FLIGHT


def _has_caught_up(response: ObservedResponse) -> bool:
    """Tell whether little has arrived since the last check. Behind a slow client, billed output waits in buffers."""
    size = response.stream.size if response.stream else 0
    before, response.size_at_check = response.size_at_check, size
    return before is not None and size - before < _BACKLOG_BYTES


def _stops_at_hang_up(attempt: PreparedAttempt, request: ModelRequest, response: ObservedResponse) -> bool:
    provider = attempt.target.provider
    is_unnoticed = provider.profile.reasons_silently and _hides_output(attempt, response)
    return provider.stops_at_hang_up and request.is_stream and not is_unnoticed


def _hides_output(attempt: PreparedAttempt, response: ObservedResponse) -> bool:
    if response.meter.shows_all_output:
        return False
    hides = attempt.model_profile.hides_reasoning
    return attempt.target.provider.profile.reasons_silently if hides is None else hides


def _most_input(attempt: PreparedAttempt, request: ModelRequest) -> int:
    stored = UNBOUNDED if names_stored_input(request) else attempt.stored_tokens
    return stored + attempt.endpoint.protocol.input_bound(request, attempt.model_profile.image_tokens)


def _has_further_work(attempt: PreparedAttempt, request: ModelRequest) -> bool:
    """Tell whether the provider may do work that only its final count shows, such as running its own tools."""
    if request.get("background") or request.get("fallbacks") or request.compaction_threshold() < math.inf:
        return True
    return bool(attempt.provider_tools(request).tools)
