"""Routes for reading, exporting and erasing the log, under /api/logs."""

from typing import Annotated

from fastapi import APIRouter, Query
from fastapi.responses import StreamingResponse

from counterfoil.api.context import ContextDep, Json
from counterfoil.api.openapi import returns
from counterfoil.api.permissions import GuardedRoute
from counterfoil.billing.usage import UsageQuery, UsageService
from counterfoil.logs.export import Export, ExportQuery
from counterfoil.logs.query import CallQuery, LogQuery
from counterfoil.logs.retention import Cleanup, Erasure, RetentionService
from counterfoil.logs.service import LogService

router = APIRouter(prefix="/api/logs", tags=["logs"], route_class=GuardedRoute)

_MEDIA_TYPES = {"csv": "text/csv", "jsonl": "application/jsonl"}


@router.get("", openapi_extra=returns("LogPage"))
def list_logs(query: Annotated[LogQuery, Query()], context: ContextDep) -> Json:
    """List log rows, newest first, by page number or by cursor."""
    return Json(LogService(context.database, context.caller).listing(query))


@router.get("/stats", openapi_extra=returns("LogStats"))
def log_stats(context: ContextDep) -> Json:
    return Json(LogService(context.database, context.caller).stats())


@router.get("/usage-stats", openapi_extra=returns("UsageReport"))
def usage_stats(query: Annotated[UsageQuery, Query()], context: ContextDep) -> Json:
    return Json(UsageService(context).stats(query))


@router.get("/usage-stats/hourly", openapi_extra=returns("HourlyUsage[]"))
def hourly_usage(query: Annotated[CallQuery, Query()], context: ContextDep) -> Json:
    return Json(UsageService(context).hourly(query))


@router.get(
    "/export",
    openapi_extra=returns(
        other={"text/csv": "string; The fields of `ExportedRow`.", "application/jsonl": "ExportedRow"}
    ),
)
def export_calls(query: Annotated[ExportQuery, Query()], context: ContextDep) -> StreamingResponse:
    """Download the matching rows, oldest first."""
    data = (chunk.data for chunk in Export(context, query).chunks())
    headers = {"content-disposition": f'attachment; filename="calls.{query.format}"'}
    return StreamingResponse(data, headers=headers, media_type=_MEDIA_TYPES[query.format])


@router.delete("/cleanup", openapi_extra=returns("CleanupResult"))
def clean_up_logs(cleanup: Annotated[Cleanup, Query()], context: ContextDep) -> Json:
    """Delete log rows and their content. Usage records and audit rows are kept."""
    return Json(RetentionService(context).clean_up(cleanup))


@router.post("/sweep", openapi_extra=returns("SweepResult"))
def sweep_logs(context: ContextDep) -> Json:
    """Run the retention cleanup now."""
    return Json(RetentionService(context).sweep())


@router.post("/erase", openapi_extra=returns("ErasureResult"))
def erase_content(erasure: Erasure, context: ContextDep) -> Json:
    """Erase the bodies of one call, run or member. The rows are kept."""
    return Json(RetentionService(context).erase(erasure))


@router.get("/{request_id}", openapi_extra=returns("LogRowDetail"))
def read_log(request_id: str, context: ContextDep) -> Json:
    """Return one row, with its headers and bodies."""
    return Json(LogService(context.database, context.caller).row(request_id))
