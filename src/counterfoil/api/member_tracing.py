"""/api/members/{name}/tracing."""

from fastapi import APIRouter

from counterfoil.api.context import Json, TheBackend, TheDesk
from counterfoil.api.guard import GuardedRoute
from counterfoil.services.member_tracing import TracingChange, TracingService

router = APIRouter(prefix="/api/members", tags=["tracing"], route_class=GuardedRoute)


@router.get("/{name}/tracing")
def read_tracing(name: str, desk: TheDesk) -> Json:
    """The secret key is never shown."""
    return Json(TracingService(desk).read(name))


@router.put("/{name}/tracing")
def change_tracing(name: str, wanted: TracingChange, desk: TheDesk, backend: TheBackend) -> Json:
    """Changes only the fields that are named. A new `host` needs `secret_key` again."""
    return Json(TracingService(desk).update(name, wanted, backend.secret, backend.config.tracing.allow_hosts))


@router.delete("/{name}/tracing")
def forget_tracing(name: str, desk: TheDesk) -> Json:
    return Json(TracingService(desk).forget(name))
