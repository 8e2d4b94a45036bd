"""Requests that the gateway makes by itself on behalf of a call, such as the judge's or a poll."""

import asyncio
from dataclasses import replace

from counterfoil.config import Target
from counterfoil.core.errors import ProviderError
from counterfoil.gateway.exchange import Exchange
from counterfoil.gateway.provider_request import prepare_attempt
from counterfoil.gateway.services import Services
from counterfoil.gateway.types import Call, Plan
from counterfoil.upstream.base import ProviderRequest
from counterfoil.wire.base import Endpoint
from counterfoil.wire.request import ModelRequest

_INHERITED_HEADERS = ("anthropic-version", "user-agent", "authorization", "x-api-key", "chatgpt-account-id")


def child_call(parent: Call, suffix: str, endpoint: Endpoint, url: str, request: ModelRequest | None = None) -> Call:
    """Return a call by the same caller to `url`, a path with its query. Its request id is `PARENT:SUFFIX`."""
    path, _, query = url.partition("?")
    inherited = {name: value for name, value in parent.info.headers.items() if name in _INHERITED_HEADERS}
    info = replace(
        parent.info,
        request_id=f"{parent.info.request_id}:{suffix}",
        method="POST" if request else "GET",
        path=path,
        query=query,
        headers={**endpoint.protocol.required_headers, **inherited},
    )
    return Call(info, parent.caller, endpoint, request)


def open_exchange(services: Services, parent: Call, call: Call, target: Target) -> Exchange:
    """Return the one attempt of a child call, with a record of its own."""
    record = services.open_record(call, parent_request_id=parent.info.request_id)
    record.mask_logins_for([target])
    attempt = prepare_attempt(call, Plan(call.info.path, call.request), target)
    return Exchange(services, call, attempt, record)


async def fetch_within(seconds: float, exchange: Exchange, request: ProviderRequest) -> None:
    try:
        async with asyncio.timeout(seconds):
            await exchange.fetch(request)
    except TimeoutError:
        raise ProviderError(504, "provider_timeout", f"The provider did not answer within {seconds:g} s.") from None
