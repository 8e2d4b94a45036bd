"""Routes that manage keys, members and workspaces, and that stop runs."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from counterfoil.admin.keys import KeyService
from counterfoil.admin.members import MemberService, WorkspaceService
from counterfoil.admin.owners import BudgetOwnerService
from counterfoil.admin.run_stops import RunStopService
from counterfoil.admin.schemas import KeyChange, MemberChange, NewKey, NewMember, NewWorkspace, WorkspaceChange
from counterfoil.admin.tracing import TracingChange, TracingService
from counterfoil.api.context import BackendDep, ContextDep, Json
from counterfoil.api.permissions import GuardedRoute
from counterfoil.billing.usage import UsageQuery, UsageService


def _owner_router(prefix: str, service: type[BudgetOwnerService[Any]]) -> APIRouter:
    router = APIRouter(prefix=prefix, tags=[f"{service.kind}s"], route_class=GuardedRoute)

    @router.get("")
    def list_all(context: ContextDep) -> Json:
        return Json(service(context).listing())

    @router.get("/spend/summary")
    def spend_summary(context: ContextDep, backend: BackendDep) -> Json:
        return Json(service(context).spend(backend.budgets.held))

    @router.get("/{name}")
    def read_one(name: str, context: ContextDep) -> Json:
        return Json(service(context).one(name))

    @router.post("/{name}/budget/reset")
    def reset_budget(name: str, context: ContextDep) -> Json:
        """Starts the period's spend from zero. The total stays."""
        return Json(service(context).reset_budget(name))

    return router


keys = _owner_router("/api/api-keys", KeyService)


@keys.post("")
def create_key(new: NewKey, context: ContextDep) -> Json:
    """The reply holds the key, which is never shown again."""
    return Json(KeyService(context).create(new))


@keys.get("/{name}/usage")
def key_usage(name: str, query: Annotated[UsageQuery, Query()], context: ContextDep) -> Json:
    return Json(UsageService(context).key_stats(name, query))


@keys.patch("/{name}")
def change_key(name: str, wanted: KeyChange, context: ContextDep) -> Json:
    return Json(KeyService(context).update(name, wanted))


@keys.post("/{name}/rotate")
def rotate_key(name: str, context: ContextDep) -> Json:
    """Gives the key a new secret. The old one stops working."""
    return Json(KeyService(context).rotate(name))


@keys.post("/{name}/stop")
def stop_key(name: str, context: ContextDep) -> Json:
    """Cuts its open calls, and refuses new ones until `is_active` is set again."""
    return Json(KeyService(context).stop(name))


@keys.delete("/{name}", status_code=204)
def revoke_key(name: str, context: ContextDep) -> Response:
    KeyService(context).revoke(name)
    return Response(status_code=204)


members = _owner_router("/api/members", MemberService)


@members.post("")
def create_member(new: NewMember, context: ContextDep) -> Json:
    return Json(MemberService(context).create(new))


@members.patch("/{name}")
def change_member(name: str, wanted: MemberChange, context: ContextDep) -> Json:
    """`is_active: false` revokes the member's keys and ends their logins."""
    return Json(MemberService(context).update(name, wanted))


tracing = APIRouter(prefix="/api/members", tags=["tracing"], route_class=GuardedRoute)


@tracing.get("/{name}/tracing")
def read_tracing(name: str, context: ContextDep) -> Json:
    """The secret key is never shown."""
    return Json(TracingService(context).read(name))


@tracing.put("/{name}/tracing")
def change_tracing(name: str, wanted: TracingChange, context: ContextDep, backend: BackendDep) -> Json:
    """Changes only the fields that are named. A new `host` needs `secret_key` again."""
    return Json(TracingService(context).update(name, wanted, backend.secret, backend.config.tracing.allow_hosts))


@tracing.delete("/{name}/tracing")
def forget_tracing(name: str, context: ContextDep) -> Json:
    return Json(TracingService(context).delete(name))


workspaces = _owner_router("/api/workspaces", WorkspaceService)


@workspaces.post("")
def create_workspace(new: NewWorkspace, context: ContextDep) -> Json:
    return Json(WorkspaceService(context).create(new))


@workspaces.patch("/{name}")
def change_workspace(name: str, wanted: WorkspaceChange, context: ContextDep) -> Json:
    return Json(WorkspaceService(context).update(name, wanted))


run_stops = APIRouter(prefix="/api/runs", tags=["runs"], route_class=GuardedRoute)


@run_stops.get("/stopped")
def list_stopped_runs(context: ContextDep) -> Json:
    return Json(RunStopService(context).listing())


@run_stops.post("/{run_id:path}/stop", status_code=204)
def stop_run(run_id: str, context: ContextDep) -> Response:
    """Cuts the open calls with this correlation id or session id, and refuses new ones."""
    RunStopService(context).stop(run_id)
    return Response(status_code=204)


@run_stops.delete("/{run_id:path}/stop", status_code=204)
def resume_run(run_id: str, context: ContextDep) -> Response:
    RunStopService(context).resume(run_id)
    return Response(status_code=204)
