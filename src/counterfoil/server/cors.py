"""What a page of another origin may do. Unless the config file names that origin, its browser lets it do nothing."""

from collections.abc import Collection

from counterfoil.gateway.visit import TRACE_HEADERS, RawHeaders, Visit

_EXPOSED = ", ".join((*TRACE_HEADERS, "x-correlation-id", "x-request-id", "retry-after")).encode()


def cors_headers(visit: Visit, allowed_origins: Collection[str]) -> RawHeaders:
    """For a request that names its origin. Cookies are never allowed: a page has to hold a key."""
    headers = [(b"access-control-expose-headers", _EXPOSED), (b"vary", b"origin")]
    if (origin := visit.headers["origin"]) in allowed_origins:
        headers.append((b"access-control-allow-origin", origin.encode()))
    return headers


def preflight_headers(visit: Visit, allowed_origins: Collection[str]) -> RawHeaders | None:
    """None unless this is a browser asking leave for an origin that has it."""
    if visit.method != "OPTIONS" or visit.headers["origin"] not in allowed_origins:
        return None
    return [
        (b"access-control-allow-methods", b"GET, POST, PUT, PATCH, DELETE"),
        (b"access-control-allow-headers", visit.headers.get("access-control-request-headers", "").encode()),
        (b"access-control-max-age", b"600"),
    ]
