"""Routes that need no key."""

from fastapi import APIRouter, Request

from counterfoil import __version__
from counterfoil.api.context import Json, TheBackend
from counterfoil.api.guard import GuardedRoute

router = APIRouter(tags=["health"], route_class=GuardedRoute)


@router.get("/api/health")
async def health(backend: TheBackend) -> Json:
    """200 while calls can be served, which they also can while the database is down."""
    backend.check_room()
    return Json({"status": "ok", "version": __version__, "database": "unavailable" if backend.is_behind() else "ok"})


@router.get("/openapi.json", include_in_schema=False)
def describe_routes(request: Request) -> Json:
    return Json(request.app.openapi())
