"""Says which routers serve which paths, so that a server loads only the parts of the API that it is asked for."""

from types import MappingProxyType

# Each router, as a module of this package and a name in it, with the starts of its paths. Routes match in this order.
_PREFIXES = MappingProxyType(
    {
        "sdk:router": ("/v1/",),
        "ops:monitoring": ("/api/health", "/metrics"),
        "sandbox:router": ("/sandbox/",),
        "external_jobs:router": ("/sandbox/harbor/v2/external-jobs",),
        "logs:router": ("/api/logs",),
        "admin:logins": ("/api/auth",),
        "admin:keys": ("/api/api-keys",),
        "admin:members": ("/api/members",),
        "admin:workspaces": ("/api/workspaces",),
        "admin:run_stops": ("/api/runs",),
        "admin:tracing": ("/api/members",),
        "transcripts:router": ("/api/runs",),
        "logs:ledger": ("/api/logs", "/api/ledger"),
        "statements:router": ("/api/statements",),
        "reconcile:router": ("/api/reconcile",),
        "recordings:router": ("/api/runs",),
        "adjustments:router": ("/api/adjustments",),
        "scores:router": ("/api/scores",),
        "budgets:router": ("/api/budgets",),
        "legal_holds:router": ("/api/legal-holds",),
        "ops:config": ("/api/config",),
        "ops:mcp": ("/api/mcp",),
        "alerts:router": ("/api/alerts",),
        "ops:batches": ("/api/batches",),
        "openapi:router": (),
    }
)
ALL_ROUTERS = tuple(_PREFIXES)


def routers_for(path: str) -> tuple[str, ...]:
    """Return the routers that a request needs. The OpenAPI document describes them all."""
    if path in ("/openapi.json", "/openapi.yaml"):
        return ALL_ROUTERS
    return tuple(name for name, prefixes in _PREFIXES.items() if path.startswith(prefixes))
