"""Puts the routes together."""

from fastapi import FastAPI

from counterfoil import __version__
from counterfoil.api import (
    auth,
    health,
    keys,
    ledger,
    logs,
    mcp,
    member_tracing,
    members,
    metrics,
    openapi,
    runs,
    sandbox,
    sdk,
    settings,
    workspaces,
)
from counterfoil.api.context import Backend
from counterfoil.api.errors import explain_errors


def bare_app(backend: Backend) -> FastAPI:
    # FastAPI's own pages would have no rule, and load their scripts from another host.
    app = FastAPI(
        title="Counterfoil",
        version=__version__,
        openapi_url=None,
        redirect_slashes=False,
        # Its own telemetry would not pass the privacy gate.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.backend = backend
    return app


def build_api(backend: Backend) -> FastAPI:
    app = bare_app(backend)
    explain_errors(app)
    busiest = sdk, health, sandbox, logs
    others = auth, keys, members, workspaces, runs, ledger, settings, metrics, member_tracing, mcp, openapi
    for routes in (*busiest, *others):
        app.router.routes += routes.router.routes  # `include_router` would build each again, during the first calls
    return app
