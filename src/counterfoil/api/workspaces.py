"""/api/workspaces."""

from counterfoil.admin.members import WorkspaceService
from counterfoil.admin.schemas import NewWorkspace, WorkspaceChange
from counterfoil.api.context import Json, TheDesk
from counterfoil.api.holders import holder_router

router = holder_router("/api/workspaces", WorkspaceService)


@router.post("")
def create_workspace(new: NewWorkspace, context: TheDesk) -> Json:
    return Json(WorkspaceService(context).create(new))


@router.patch("/{name}")
def change_workspace(name: str, wanted: WorkspaceChange, context: TheDesk) -> Json:
    return Json(WorkspaceService(context).update(name, wanted))
