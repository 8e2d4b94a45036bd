"""/api/runs."""

from fastapi import APIRouter, Response

from counterfoil.admin.run_stops import RunStopService
from counterfoil.api.context import Json, TheDesk
from counterfoil.api.permissions import GuardedRoute

router = APIRouter(prefix="/api/runs", tags=["runs"], route_class=GuardedRoute)


@router.get("/stopped")
def list_stopped_runs(context: TheDesk) -> Json:
    return Json(RunStopService(context).listing())


@router.post("/{run_id:path}/stop", status_code=204)
def stop_run(run_id: str, context: TheDesk) -> Response:
    """Cuts the open calls with this correlation id or session id, and refuses new ones."""
    RunStopService(context).stop(run_id)
    return Response(status_code=204)


@router.delete("/{run_id:path}/stop", status_code=204)
def resume_run(run_id: str, context: TheDesk) -> Response:
    RunStopService(context).resume(run_id)
    return Response(status_code=204)
