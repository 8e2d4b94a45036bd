"""/api/members/{name}/tracing."""

from fastapi import APIRouter

from counterfoil.admin.tracing import TracingChange, TracingService
from counterfoil.api.context import Json, TheBackend, TheDesk
from counterfoil.api.permissions import GuardedRoute

router = APIRouter(prefix="/api/members", tags=["tracing"], route_class=GuardedRoute)


@router.get("/{name}/tracing")
def read_tracing(name: str, context: TheDesk) -> Json:
    """The secret key is never shown."""
    return Json(TracingService(context).read(name))


@router.put("/{name}/tracing")
def change_tracing(name: str, wanted: TracingChange, context: TheDesk, backend: TheBackend) -> Json:
    """Changes only the fields that are named. A new `host` needs `secret_key` again."""
    return Json(TracingService(context).update(name, wanted, backend.secret, backend.config.tracing.allow_hosts))


@router.delete("/{name}/tracing")
def forget_tracing(name: str, context: TheDesk) -> Json:
    return Json(TracingService(context).forget(name))
