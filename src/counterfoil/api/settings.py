"""/api/config."""

from typing import Any

from fastapi import APIRouter

from counterfoil.api.context import Json, TheBackend, TheDesk
from counterfoil.api.guard import GuardedRoute
from counterfoil.config.tuning import LIVE_SECTIONS
from counterfoil.services.providers import reveal_key
from counterfoil.services.settings import SettingsService

router = APIRouter(prefix="/api/config", tags=["settings"], route_class=GuardedRoute)


def _serve(section: str) -> None:
    path = f"/server/{section.replace('_', '-')}"

    @router.get(path, name=f"read_{section}")
    def read(desk: TheDesk) -> Json:
        """`pinned` lists those that the config file sets."""
        return Json(SettingsService(desk, section).read())

    @router.put(path, name=f"change_{section}")
    def change(changes: dict[str, Any], desk: TheDesk) -> Json:
        """Changes only the settings that are named. They hold from the next call."""
        return Json(SettingsService(desk, section).update(changes))


for _section in LIVE_SECTIONS:
    _serve(_section)


@router.post("/providers/{name:path}/reveal-key")
def reveal_provider_key(name: str, desk: TheDesk, backend: TheBackend) -> Json:
    """Refused unless the config file sets `allow_key_reveal`."""
    return Json(reveal_key(desk, backend.config, name), headers={"cache-control": "no-store"})
