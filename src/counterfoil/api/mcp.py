"""/api/mcp."""

from fastapi import APIRouter

from counterfoil.api.context import Json, TheBackend, TheCaller
from counterfoil.api.permissions import GuardedRoute

router = APIRouter(prefix="/api/mcp", tags=["mcp"], route_class=GuardedRoute)


@router.get("/servers")
async def list_mcp_servers(backend: TheBackend, caller: TheCaller) -> Json:
    """The MCP servers that the caller's key may use. Their health is what this node last saw of them."""
    return Json(backend.mcp.listing(caller))
