"""The routes that keys, members and workspaces have alike."""

from typing import Any

from fastapi import APIRouter

from counterfoil.admin.owners import BudgetOwnerService
from counterfoil.api.context import Json, TheBackend, TheDesk
from counterfoil.api.permissions import GuardedRoute


def holder_router(prefix: str, service: type[BudgetOwnerService[Any]]) -> APIRouter:
    router = APIRouter(prefix=prefix, tags=[f"{service.kind}s"], route_class=GuardedRoute)

    @router.get("")
    def list_all(context: TheDesk) -> Json:
        return Json(service(context).listing())

    @router.get("/spend/summary")
    def spend_summary(context: TheDesk, backend: TheBackend) -> Json:
        return Json(service(context).spend(backend.budgets.held))

    @router.get("/{name}")
    def read_one(name: str, context: TheDesk) -> Json:
        return Json(service(context).one(name))

    @router.post("/{name}/budget/reset")
    def reset_budget(name: str, context: TheDesk) -> Json:
        """Starts the period's spend from zero. The total stays."""
        return Json(service(context).reset_budget(name))

    return router
