"""/api/logs."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from counterfoil.api.context import Json, TheDesk
from counterfoil.api.guard import GuardedRoute
from counterfoil.services.export import Export, ExportQuery
from counterfoil.services.log_query import CallQuery, LogQuery
from counterfoil.services.logs import LogService
from counterfoil.services.retention import Cleanup, Erasure, RetentionService
from counterfoil.services.usage import UsageQuery, UsageService

router = APIRouter(prefix="/api/logs", tags=["logs"], route_class=GuardedRoute)

_MEDIA_TYPES = {"csv": "text/csv", "jsonl": "application/jsonl"}


@router.get("")
def list_logs(query: Annotated[LogQuery, Query()], desk: TheDesk) -> Json:
    """Newest first, by page or by cursor."""
    return Json(LogService(desk.database, desk.caller).listing(query))


@router.get("/stats")
def log_stats(desk: TheDesk) -> Json:
    return Json(LogService(desk.database, desk.caller).stats())


@router.get("/usage-stats")
def usage_stats(query: Annotated[UsageQuery, Query()], desk: TheDesk) -> Json:
    return Json(UsageService(desk).stats(query))


@router.get("/usage-stats/hourly")
def hourly_usage(query: Annotated[CallQuery, Query()], desk: TheDesk) -> Json:
    return Json(UsageService(desk).hourly(query))


@router.get("/export")
def export_calls(query: Annotated[ExportQuery, Query()], desk: TheDesk) -> StreamingResponse:
    """Oldest first."""
    data = (chunk.data for chunk in Export(desk, query).chunks())
    headers = {"content-disposition": f'attachment; filename="calls.{query.format}"'}
    return StreamingResponse(data, headers=headers, media_type=_MEDIA_TYPES[query.format])


@router.delete("/cleanup")
def clean_up_logs(cleanup: Annotated[Cleanup, Query()], desk: TheDesk) -> Json:
    """Deletes log rows and their content. Usage records and audit rows stay."""
    return Json(RetentionService(desk).clean_up(cleanup))


@router.post("/sweep")
def sweep_logs(desk: TheDesk) -> Json:
    """Enforces retention now."""
    return Json(RetentionService(desk).sweep())


@router.post("/erase")
def erase_content(erasure: Erasure, desk: TheDesk) -> Json:
    """Erases the bodies of one call, run or member. Their rows stay."""
    return Json(RetentionService(desk).erase(erasure))


@router.get("/{request_id}")
def read_log(request_id: str, desk: TheDesk) -> Json:
    """One row, with its headers and bodies."""
    return Json(LogService(desk.database, desk.caller).row(request_id))
