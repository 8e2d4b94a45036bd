"""The routes that an SDK uses for content-blind records. They share /v1 with the model routes."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Request
from fastapi.responses import StreamingResponse

from counterfoil.api.context import BackendDep, ContextDep, Json
from counterfoil.api.permissions import GuardedRoute
from counterfoil.records.sdk_batch import MAX_BYTES
from counterfoil.sdk_records.export import ChainExport, ChainExportQuery
from counterfoil.sdk_records.service import (
    InWorkspace,
    NewSystem,
    PolicyService,
    RecordQuery,
    SdkRecordService,
    SystemChange,
    SystemService,
)

PREFIXES = ("/v1/logs", "/v1/policies", "/v1/systems", "/v1/stats", "/v1/verify", "/v1/health")
_MEDIA_TYPES = {"json": "application/json", "csv": "text/csv"}


class _BatchRoute(GuardedRoute):
    max_body = MAX_BYTES


router = APIRouter(prefix="/v1", tags=["sdk"], route_class=GuardedRoute)

WorkspaceParams = Annotated[InWorkspace, Query()]


async def take_batch(request: Request) -> Json:
    """All of its records, or none. The receipts are sent after the commit."""
    intake, state = request.app.state.backend.intake, request.state
    return Json(await intake.ingest(state.info, state.caller, await request.body()), 202)


router.add_api_route("/logs/batch", take_batch, methods=["POST"], status_code=202, route_class_override=_BatchRoute)


@router.get("/logs")
def list_records(query: Annotated[RecordQuery, Query()], context: ContextDep) -> Json:
    """Newest first."""
    return Json(SdkRecordService(context, query).listing(query))


@router.get("/logs/export")
def export_records(
    query: Annotated[ChainExportQuery, Query()], context: ContextDep, backend: BackendDep
) -> StreamingResponse:
    """Oldest first. For `counterfoil verify` and the SDK's `explain`."""
    export = ChainExport(context, backend.checkpoints, query)
    headers = {"content-disposition": f'attachment; filename="sdk-records.{query.format}"'}
    if export.page.next:
        headers["link"] = f'<{export.page.next}>; rel="next"'
    return StreamingResponse(export.chunks(), headers=headers, media_type=_MEDIA_TYPES[query.format])


@router.get("/logs/{seq}")
def read_record(seq: str, where: WorkspaceParams, context: ContextDep) -> Json:
    return Json(SdkRecordService(context, where).one(seq))


@router.get("/stats")
def record_stats(where: WorkspaceParams, context: ContextDep) -> Json:
    return Json(SdkRecordService(context, where).stats())


@router.get("/verify")
def verify_chain(where: WorkspaceParams, context: ContextDep) -> Json:
    """Works out every hash of the workspace's chain again."""
    return Json(SdkRecordService(context, where).verify())


@router.get("/health")
def check_key(where: WorkspaceParams, context: ContextDep) -> Json:
    """200 if the key is good and the database answers."""
    return Json(SdkRecordService(context, where).health())


@router.get("/policies")
def read_policy(where: WorkspaceParams, context: ContextDep) -> Json:
    return Json(PolicyService(context, where).read())


@router.put("/policies")
def change_policy(changes: dict[str, Any], where: WorkspaceParams, context: ContextDep) -> Json:
    """Changes only the settings that are named."""
    return Json(PolicyService(context, where).update(changes))


@router.get("/systems")
def list_systems(where: WorkspaceParams, context: ContextDep) -> Json:
    return Json(SystemService(context, where).listing())


@router.post("/systems", status_code=201)
def create_system(new: NewSystem, where: WorkspaceParams, context: ContextDep) -> Json:
    return Json(SystemService(context, where).create(new), 201)


@router.get("/systems/{system_id}")
def read_system(system_id: str, where: WorkspaceParams, context: ContextDep) -> Json:
    return Json(SystemService(context, where).one(system_id))


@router.patch("/systems/{system_id}")
def change_system(system_id: str, wanted: SystemChange, where: WorkspaceParams, context: ContextDep) -> Json:
    return Json(SystemService(context, where).update(system_id, wanted))


@router.delete("/systems/{system_id}")
def retire_system(system_id: str, where: WorkspaceParams, context: ContextDep) -> Json:
    """New records may no longer name it."""
    return Json(SystemService(context, where).retire(system_id))
