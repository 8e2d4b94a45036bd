"""/api/config."""

from typing import Any

from fastapi import APIRouter

from counterfoil.api.context import Json, TheBackend, TheDesk
from counterfoil.api.guard import GuardedRoute
from counterfoil.services.providers import reveal_key
from counterfoil.services.settings import LoggingService

router = APIRouter(prefix="/api/config", tags=["settings"], route_class=GuardedRoute)


@router.get("/server/logging")
def read_logging(desk: TheDesk) -> Json:
    """`pinned` lists those that the config file sets."""
    return Json(LoggingService(desk).read())


@router.put("/server/logging")
def change_logging(changes: dict[str, Any], desk: TheDesk) -> Json:
    """Changes only the settings that are named. They hold from the next call."""
    return Json(LoggingService(desk).update(changes))


@router.post("/providers/{name:path}/reveal-key")
def reveal_provider_key(name: str, desk: TheDesk, backend: TheBackend) -> Json:
    """Refused unless the config file sets `allow_key_reveal`."""
    return Json(reveal_key(desk, backend.config, name), headers={"cache-control": "no-store"})
