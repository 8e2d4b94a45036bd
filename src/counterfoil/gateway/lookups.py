"""Asks a provider for the usage of a response whose end the gateway did not see."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator
from urllib.parse import quote

from counterfoil.core.errors import HttpError
from counterfoil.gateway.exchange import Exchange
from counterfoil.gateway.hooks import child_call, fetch_within, open_exchange
from counterfoil.gateway.provider_request import build_provider_request
from counterfoil.gateway.services import Services
from counterfoil.gateway.types import ObservedResponse
from counterfoil.wire.responses import CREATE_RESPONSE

logger = logging.getLogger(__name__)

_FIRST_POLL_SECONDS = 0.25
_LONGEST_POLL_SECONDS = 30.0


def can_look_up(exchange: Exchange) -> bool:
    """Tell whether an attempt's stream broke off with no final usage, which its provider may still give."""
    attempt, meter = exchange.attempt, exchange.response.meter
    if meter.usage_is_final or meter.ended or meter.failed or meter.in_background or not meter.response_id:
        return False
    if not (exchange.response.stream and attempt.request and exchange.send_state.may_be_billed):
        return False
    is_stored = attempt.endpoint is CREATE_RESPONSE and attempt.request.get("store") is not False
    return is_stored or attempt.target.provider.profile.cost_lookup_path is not None


async def look_up_usage(services: Services, exchange: Exchange) -> None:
    """Give the attempt's meter the provider's own figures, waiting for them as long as for a silent provider."""
    meter, cost_path = exchange.response.meter, exchange.attempt.target.provider.profile.cost_lookup_path
    url = f"/v1{cost_path}{_quoted(meter.response_id)}" if cost_path else stored_response_path(meter.response_id)
    async for found in poll(services, exchange, url, services.timeouts.silence_seconds):
        if found.status == 200 and cost_path:
            return meter.read_generation(found.body)
        if found.status == 200 and found.meter.is_settled:
            return meter.read_body(found.body)
        # A cost is not found until the work has ended, whereas a stored response is there from its start.
        if not (found.meter.is_running or (cost_path and found.status not in (400, 401, 403))):
            break
    return None


async def poll(
    services: Services, exchange: Exchange, url: str, seconds: float, delay: float = _FIRST_POLL_SECONDS
) -> AsyncIterator[ObservedResponse]:
    """Fetch a URL at the attempt's provider again and again for so many seconds, with growing pauses."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        await asyncio.sleep(delay)
        delay = min(delay * 1.5, _LONGEST_POLL_SECONDS)
        yield await fetch(services, exchange, url)


async def fetch(services: Services, exchange: Exchange, url: str) -> ObservedResponse:
    """Fetch a URL at the attempt's provider, which is free and is not recorded. The status is None if that fails."""
    call = child_call(exchange.call, "poll", CREATE_RESPONSE, url)
    lookup = open_exchange(services, exchange.call, call, exchange.attempt.target)
    request, _ = build_provider_request(call, lookup.attempt, None)
    try:
        await fetch_within(_LONGEST_POLL_SECONDS, lookup, request)
    except HttpError as error:
        logger.warning("The usage of a response could not be fetched: %s", error.message)
        lookup.response.status = None
    return lookup.response


def stored_response_path(response_id: str) -> str:
    return f"/v1/responses/{_quoted(response_id)}"


def _quoted(response_id: str) -> str:
    return quote(response_id, "", errors="replace")
