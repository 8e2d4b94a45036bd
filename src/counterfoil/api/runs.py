"""/api/runs."""

from fastapi import APIRouter, Response

from counterfoil.api.context import Json, TheDesk
from counterfoil.api.guard import GuardedRoute
from counterfoil.services.run_stops import RunStopService

router = APIRouter(prefix="/api/runs", tags=["runs"], route_class=GuardedRoute)


@router.get("/stopped")
def list_stopped_runs(desk: TheDesk) -> Json:
    return Json(RunStopService(desk).listing())


@router.post("/{run_id:path}/stop", status_code=204)
def stop_run(run_id: str, desk: TheDesk) -> Response:
    """Cuts the open calls with this correlation id or session id, and refuses new ones."""
    RunStopService(desk).stop(run_id)
    return Response(status_code=204)


@router.delete("/{run_id:path}/stop", status_code=204)
def resume_run(run_id: str, desk: TheDesk) -> Response:
    RunStopService(desk).resume(run_id)
    return Response(status_code=204)
