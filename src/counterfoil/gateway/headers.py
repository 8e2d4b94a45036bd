"""Which headers cross the gateway. All do but those named here, so that a provider's next feature just works."""

from collections.abc import Iterable

from counterfoil import money
from counterfoil.config import Provider
from counterfoil.gateway.visit import AGENT_HEADERS, KEY_HEADERS, SESSION_HEADERS, TRACE_HEADERS, RawHeaders, Visit

_REMAINING = "x-budget-remaining-usd"
_CLAMPED = "x-budget-clamped-max-tokens"
_PER_CONNECTION = (
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authenticate",
    "proxy-authorization",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "content-length",
    "content-encoding",
)
_NOT_TO_PROVIDER = frozenset(
    {
        *_PER_CONNECTION,
        *KEY_HEADERS,
        *("api-key", "x-goog-api-key", "cookie", "host", "expect", "accept-encoding", "http2-settings"),
        *("forwarded", "x-forwarded-for", "x-forwarded-host", "x-forwarded-proto", "x-forwarded-port", "x-real-ip"),
        # These choose the account that pays, which is the operator's choice.
        *("openai-organization", "openai-project"),
    }
)
_NOT_TO_CLIENT = frozenset(
    name.encode()
    for name in (
        *_PER_CONNECTION,
        *SESSION_HEADERS,
        *AGENT_HEADERS,
        *TRACE_HEADERS,
        *("x-correlation-id", _REMAINING, _CLAMPED),
        # These speak for the provider's host, and a browser would apply them to ours.
        *("set-cookie", "alt-svc", "strict-transport-security", "access-control-allow-origin"),
        *("access-control-allow-credentials", "access-control-expose-headers"),
    )
)
_FIRST_BEARER_VERSION = "2026-10-21"


def to_provider(visit: Visit, provider: Provider, *, anthropic: bool) -> dict[str, str]:
    credential = visit.credential or "\0"
    headers = {
        name: value for name, value in visit.headers.items() if name not in _NOT_TO_PROVIDER and credential not in value
    }
    headers["accept-encoding"] = "identity"  # a compressor would hold events back
    if provider.auth == "client":
        headers |= visit.logins()
    elif provider.api_key:
        older_anthropic = anthropic and headers.get("anthropic-version", "") < _FIRST_BEARER_VERSION
        if provider.auth == "x-api-key" or (provider.auth == "auto" and older_anthropic):
            headers["x-api-key"] = provider.api_key
        else:
            headers["authorization"] = f"Bearer {provider.api_key}"
    return headers


def translated(headers: dict[str, str], *, anthropic: bool) -> dict[str, str]:
    """Those of the client's protocol would mean nothing in the provider's."""
    kept = {name: value for name, value in headers.items() if not name.startswith(("anthropic-", "openai-"))}
    return kept | {"anthropic-version": "2023-06-01"} if anthropic else kept


def to_client(headers: Iterable[tuple[bytes, bytes]]) -> RawHeaders:
    return [
        (b"x-provider-request-id" if name == b"x-request-id" else name, value)
        for raw_name, value in headers
        if (name := raw_name.lower()) not in _NOT_TO_CLIENT
    ]


def about_budget(remaining: int | None, output_limit: int | None) -> RawHeaders:
    headers = [] if remaining is None else [(_REMAINING.encode(), money.digits(remaining).encode())]
    return headers if output_limit is None else [*headers, (_CLAMPED.encode(), b"%d" % output_limit)]
