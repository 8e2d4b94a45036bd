"""The routes that keys, members and workspaces have alike."""

from typing import Any

from fastapi import APIRouter

from counterfoil.api.context import Json, TheBackend, TheDesk
from counterfoil.api.guard import GuardedRoute
from counterfoil.services.holders import HolderService


def holder_router(prefix: str, service: type[HolderService[Any]]) -> APIRouter:
    router = APIRouter(prefix=prefix, tags=[f"{service.kind}s"], route_class=GuardedRoute)

    @router.get("")
    def list_all(desk: TheDesk) -> Json:
        return Json(service(desk).listing())

    @router.get("/spend/summary")
    def spend_summary(desk: TheDesk, backend: TheBackend) -> Json:
        return Json(service(desk).spend(backend.budgets.held))

    @router.get("/{name}")
    def read_one(name: str, desk: TheDesk) -> Json:
        return Json(service(desk).one(name))

    @router.post("/{name}/budget/reset")
    def reset_budget(name: str, desk: TheDesk) -> Json:
        """Starts the period's spend from zero. The total stays."""
        return Json(service(desk).reset_budget(name))

    return router
