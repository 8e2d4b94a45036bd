"""What the wire format and the log call a workspace and its SDK records."""

from typing import Annotated
from uuid import NAMESPACE_URL, uuid5

from pydantic import BaseModel, Field

from counterfoil.errors import HttpError
from counterfoil.services.desk import Desk
from counterfoil.services.log_query import Text
from counterfoil.services.scope import sees_everything
from counterfoil.store.directory import Workspace


class InWorkspace(BaseModel):
    workspace: Annotated[Text | None, Field(description="For admins and auditors. By default, the caller's.")] = None

    def chosen(self, desk: Desk) -> Workspace:
        """A chain can be checked only as a whole, and holds no content. So all of its workspace may read it."""
        workspaces = desk.read().workspaces
        own = workspaces[desk.caller.workspace_id]
        if not self.workspace:
            return own
        for workspace in workspaces.values() if sees_everything(desk.caller) else [own]:
            if workspace.name == self.workspace:
                return workspace
        raise HttpError(404, "workspace_not_found", "There is no workspace of that name.", param="workspace")


def org_id_of(workspace: Workspace) -> str:
    return str(uuid5(NAMESPACE_URL, f"counterfoil:workspace:{workspace.id}:{workspace.created_us}"))


def request_id_of(workspace_id: int, event_id: str) -> str:
    """Two workspaces may use one event id."""
    return f"sdk-{workspace_id}-{event_id}"
