"""/api/config."""

from typing import Any

from fastapi import APIRouter

from counterfoil.admin.providers import list_providers, reveal_key
from counterfoil.admin.settings import SettingsService
from counterfoil.api.context import Json, TheBackend, TheDesk
from counterfoil.api.permissions import GuardedRoute
from counterfoil.config.runtime import LIVE_SECTIONS

router = APIRouter(prefix="/api/config", tags=["settings"], route_class=GuardedRoute)


def _serve(section: str) -> None:
    path = f"/server/{section.replace('_', '-')}"

    @router.get(path, name=f"read_{section}")
    def read(context: TheDesk) -> Json:
        """`pinned` lists those that the config file sets."""
        return Json(SettingsService(context, section).read())

    @router.put(path, name=f"change_{section}")
    def change(changes: dict[str, Any], context: TheDesk) -> Json:
        """Changes only the settings that are named. They hold from the next call."""
        return Json(SettingsService(context, section).update(changes))


for _section in LIVE_SECTIONS:
    _serve(_section)


@router.get("/status")
async def read_config_status(backend: TheBackend) -> Json:
    """When this node last took up its config file, why it refused a later one, and what needs a restart."""
    return Json(backend.reloads.status())


@router.post("/reload")
async def reload_config(context: TheDesk, backend: TheBackend) -> Json:
    """Has this node read its config file again. A file with a mistake gives 422, and changes nothing."""
    await backend.reloads.reload(context)
    return Json(backend.reloads.status())


@router.get("/providers")
async def list_configured_providers(backend: TheBackend) -> Json:
    """Their health is what this node last saw of them."""
    return Json(list_providers(backend.config, backend.health))


@router.post("/providers/{name:path}/reveal-key")
def reveal_provider_key(name: str, context: TheDesk, backend: TheBackend) -> Json:
    """Refused unless the config file sets `allow_key_reveal`."""
    return Json(reveal_key(context, backend.config, name), headers={"cache-control": "no-store"})
