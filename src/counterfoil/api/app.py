"""Builds the FastAPI application from the route modules."""

from collections.abc import Iterable
from pkgutil import resolve_name

from fastapi import FastAPI

from counterfoil import __version__
from counterfoil.api.backend import Backend
from counterfoil.api.errors import handle_errors
from counterfoil.api.routers import ALL_ROUTERS


def bare_app(backend: Backend) -> FastAPI:
    """Return an application with no routes, for the API or the console."""
    # FastAPI's documentation pages would have no permission rule, and would load their scripts from another host.
    app = FastAPI(
        title="Counterfoil",
        version=__version__,
        openapi_url=None,
        redirect_slashes=False,
        # FastAPI's telemetry would bypass the privacy filter.
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    app.state.backend = backend
    return app


def build_api(backend: Backend, routers: Iterable[str] = ALL_ROUTERS) -> FastAPI:
    """Return an application that serves the API, or a part of it. It imports the modules of its routers."""
    app = bare_app(backend)
    handle_errors(app)
    for name in routers:
        # `include_router` would build each route again, during the first calls.
        app.router.routes += resolve_name(f"counterfoil.api.{name}").routes
    return app
