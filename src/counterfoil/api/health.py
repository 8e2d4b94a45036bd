"""/api/health, which needs no key."""

from fastapi import APIRouter

from counterfoil import __version__
from counterfoil.api.context import Json, TheBackend
from counterfoil.api.permissions import GuardedRoute

router = APIRouter(tags=["health"], route_class=GuardedRoute)


@router.get("/api/health/ready")
@router.get("/api/health")
async def health(backend: TheBackend) -> Json:
    """200 while calls can be served, which they also can while the database is down."""
    backend.check_room()
    return Json({"status": "ok", "version": __version__, "database": "unavailable" if backend.is_behind() else "ok"})


@router.get("/api/health/live")
async def is_alive() -> Json:
    """200 even with a full disk, which no restart would mend."""
    return Json({"status": "ok", "version": __version__})
