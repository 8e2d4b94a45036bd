"""Puts the routes together."""

from fastapi import FastAPI

from counterfoil import __version__
from counterfoil.api import admin, auth, ledger, logs, openapi, ops, sandbox, sdk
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
    # Routes are matched in order, so the busiest come first.
    for router in (
        *(sdk.router, ops.monitoring, sandbox.router, logs.router),
        *(auth.router, admin.keys, admin.members, admin.workspaces, admin.run_stops, admin.tracing),
        *(ledger.router, ops.config, ops.mcp, openapi.router),
    ):
        app.router.routes += router.routes  # `include_router` would build each again, during the first calls
    return app
