"""Routes for operating a node: health checks, metrics, settings, providers and MCP servers."""

from typing import Any

from fastapi import APIRouter, Response

from counterfoil import __version__
from counterfoil.admin.providers import list_providers, reveal_key
from counterfoil.admin.settings import SettingsService
from counterfoil.api.context import BackendDep, CallerDep, ContextDep, Json
from counterfoil.api.permissions import GuardedRoute
from counterfoil.config.runtime import LIVE_SECTIONS

monitoring = APIRouter(tags=["health"], route_class=GuardedRoute)


@monitoring.get("/api/health/ready")
@monitoring.get("/api/health")
async def health(backend: BackendDep) -> Json:
    """200 while calls can be served, which they also can while the database is down."""
    backend.check_room()
    return Json({"status": "ok", "version": __version__, "database": "unavailable" if backend.is_behind() else "ok"})


@monitoring.get("/api/health/live")
async def is_alive() -> Json:
    """200 even with a full disk, which no restart would mend."""
    return Json({"status": "ok", "version": __version__})


@monitoring.get("/metrics", response_class=Response)
def read_metrics(backend: BackendDep) -> Response:
    """In Prometheus's text format. The counts are those of this process, since it started."""
    return Response(backend.metrics.text(), media_type="text/plain; version=0.0.4; charset=utf-8")


config = APIRouter(prefix="/api/config", tags=["settings"], route_class=GuardedRoute)


def _serve(section: str) -> None:
    path = f"/server/{section.replace('_', '-')}"

    @config.get(path, name=f"read_{section}")
    def read(context: ContextDep) -> Json:
        """`pinned` lists those that the config file sets."""
        return Json(SettingsService(context, section).read())

    @config.put(path, name=f"change_{section}")
    def change(changes: dict[str, Any], context: ContextDep) -> Json:
        """Changes only the settings that are named. They hold from the next call."""
        return Json(SettingsService(context, section).update(changes))


for _section in LIVE_SECTIONS:
    _serve(_section)


@config.get("/status")
async def read_config_status(backend: BackendDep) -> Json:
    """When this node last took up its config file, why it refused a later one, and what needs a restart."""
    return Json(backend.reloads.status())


@config.post("/reload")
async def reload_config(context: ContextDep, backend: BackendDep) -> Json:
    """Has this node read its config file again. A file with a mistake gives 422, and changes nothing."""
    await backend.reloads.reload(context)
    return Json(backend.reloads.status())


@config.get("/providers")
async def list_configured_providers(backend: BackendDep) -> Json:
    """Their health is what this node last saw of them."""
    return Json(list_providers(backend.config, backend.health))


@config.post("/providers/{name:path}/reveal-key")
def reveal_provider_key(name: str, context: ContextDep, backend: BackendDep) -> Json:
    """Refused unless the config file sets `allow_key_reveal`."""
    return Json(reveal_key(context, backend.config, name), headers={"cache-control": "no-store"})


mcp = APIRouter(prefix="/api/mcp", tags=["mcp"], route_class=GuardedRoute)


@mcp.get("/servers")
async def list_mcp_servers(backend: BackendDep, caller: CallerDep) -> Json:
    """The MCP servers that the caller's key may use. Their health is what this node last saw of them."""
    return Json(backend.mcp.listing(caller))
