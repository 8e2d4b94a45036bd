"""Workspaces: groups of members that share a budget."""

from collections.abc import Iterable

from counterfoil.services.holders import HolderService
from counterfoil.services.shapes import NewWorkspace, WorkspaceChange
from counterfoil.store.directory import Directory, Workspace, add, change
from counterfoil.wire.jsontext import JsonObject


class WorkspaceService(HolderService[Workspace]):
    kind = "workspace"

    def create(self, new: NewWorkspace) -> JsonObject:
        with self._desk.change("workspace", "create", new.name) as (connection, directory):
            self._check_unused(directory, new.name)
            return self._view(add(connection, Workspace, **new.columns()), directory)

    def update(self, name: str, wanted: WorkspaceChange) -> JsonObject:
        with self._desk.change("workspace", "update", name) as (connection, directory):
            return self._view(change(connection, self.find(directory, name), **wanted.columns()), directory)

    def _all(self, directory: Directory) -> Iterable[Workspace]:
        return directory.workspaces.values()

    def _details(self, holder: Workspace, directory: Directory) -> JsonObject:
        members = directory.members.values()
        active = sum(member.is_active and member.workspace_id == holder.id for member in members)
        return {"members": active, "run_quota": holder.run_quota}
