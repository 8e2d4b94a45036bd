"""/api/logs."""

from typing import Annotated

from fastapi import APIRouter, Query

from counterfoil.api.context import Json, TheBackend, TheCaller
from counterfoil.api.guard import GuardedRoute
from counterfoil.services.log_query import LogQuery
from counterfoil.services.logs import LogService

router = APIRouter(prefix="/api/logs", tags=["logs"], route_class=GuardedRoute)


@router.get("")
def list_logs(query: Annotated[LogQuery, Query()], backend: TheBackend, caller: TheCaller) -> Json:
    """Newest first, by page or by cursor."""
    return Json(LogService(backend.database, caller).listing(query))


@router.get("/stats")
def log_stats(backend: TheBackend, caller: TheCaller) -> Json:
    return Json(LogService(backend.database, caller).stats())


@router.get("/{request_id}")
def read_log(request_id: str, backend: TheBackend, caller: TheCaller) -> Json:
    """One row, with its headers and bodies."""
    return Json(LogService(backend.database, caller).row(request_id))
