"""/api/workspaces."""

from counterfoil.api.context import Json, TheDesk
from counterfoil.api.holders import holder_router
from counterfoil.services.shapes import NewWorkspace, WorkspaceChange
from counterfoil.services.workspaces import WorkspaceService

router = holder_router("/api/workspaces", WorkspaceService)


@router.post("")
def create_workspace(new: NewWorkspace, desk: TheDesk) -> Json:
    return Json(WorkspaceService(desk).create(new))


@router.patch("/{name}")
def change_workspace(name: str, wanted: WorkspaceChange, desk: TheDesk) -> Json:
    return Json(WorkspaceService(desk).update(name, wanted))
