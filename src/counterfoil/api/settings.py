"""/api/config/server."""

from typing import Any

from fastapi import APIRouter

from counterfoil.api.context import Json, TheDesk
from counterfoil.api.guard import GuardedRoute
from counterfoil.services.settings import LoggingService

router = APIRouter(prefix="/api/config/server", tags=["settings"], route_class=GuardedRoute)


@router.get("/logging")
def read_logging(desk: TheDesk) -> Json:
    """`pinned` lists those that the config file sets."""
    return Json(LoggingService(desk).read())


@router.put("/logging")
def change_logging(changes: dict[str, Any], desk: TheDesk) -> Json:
    """Changes only the settings that are named. They hold from the next call."""
    return Json(LoggingService(desk).update(changes))
