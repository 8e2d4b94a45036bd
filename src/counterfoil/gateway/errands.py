"""Requests that the gateway makes by itself, on behalf of a client's call."""

import asyncio
from dataclasses import replace

from counterfoil.config import Target
from counterfoil.core.errors import HttpError
from counterfoil.gateway import relay
from counterfoil.gateway.call import Call
from counterfoil.gateway.outbound import address
from counterfoil.upstream.base import Upstream
from counterfoil.wire.base import Endpoint

_KEPT_HEADERS = ("anthropic-version", "user-agent", "authorization", "x-api-key", "chatgpt-account-id")


def child_of(parent: Call, suffix: str, endpoint: Endpoint, method: str, path: str, query: str = "") -> Call:
    """Its request id is the parent's, then a colon and `suffix`."""
    info = replace(
        parent.info,
        request_id=f"{parent.info.request_id}:{suffix}",
        method=method,
        path=path,
        query=query,
        headers={name: value for name, value in parent.info.headers.items() if name in _KEPT_HEADERS},
    )
    call = Call.open(info, parent.caller, endpoint)
    call.parent_request_id, call.member_secrets = parent.info.request_id, parent.member_secrets
    return call


def errand(parent: Call, suffix: str, endpoint: Endpoint, target: Target, path: str, query: str = "") -> Call:
    """A GET that is ready to leave."""
    call = child_of(parent, suffix, endpoint, "GET", path, query)
    call.target, call.targets = target, (target,)
    address(call)
    return call


async def fetch(call: Call, upstream: Upstream, seconds: float) -> None:
    assert call.outbound is not None
    try:
        async with asyncio.timeout(seconds):
            reply = await upstream.send(call.outbound)
            try:
                relay.take_head(call, reply)
                await relay.take_body(call, reply)
            finally:
                reply.close()
    except TimeoutError:
        raise HttpError(504, "provider_timeout", f"The provider did not answer within {seconds:g} s.") from None
