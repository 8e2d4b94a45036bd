"""Workspaces: groups of members that share a budget.

Members. One who leaves is deactivated and never deleted, so that their rows keep an owner.
"""

from collections.abc import Iterable

from counterfoil.admin.owners import BudgetOwnerService
from counterfoil.admin.schemas import MemberChange, NewMember, NewWorkspace, WorkspaceChange
from counterfoil.core.clock import now_us
from counterfoil.store.access.directory import AccessSnapshot, Member, Workspace, add, change, end_member_logins
from counterfoil.wire.jsontext import JsonObject


class WorkspaceService(BudgetOwnerService[Workspace]):
    kind = "workspace"

    def create(self, new: NewWorkspace) -> JsonObject:
        with self._context.change("workspace", "create", new.name) as (connection, directory):
            self._check_unused(directory, new.name)
            return self._view(add(connection, Workspace, **new.columns()), directory)

    def update(self, name: str, wanted: WorkspaceChange) -> JsonObject:
        with self._context.change("workspace", "update", name) as (connection, directory):
            return self._view(change(connection, self.find(directory, name), **wanted.columns()), directory)

    def _all(self, directory: AccessSnapshot) -> Iterable[Workspace]:
        return directory.workspaces.values()

    def _details(self, holder: Workspace, directory: AccessSnapshot) -> JsonObject:
        members = directory.members.values()
        active = sum(member.is_active and member.workspace_id == holder.id for member in members)
        return {"members": active, "run_quota": holder.run_quota}


FIRST_ADMIN = "admin"


class MemberService(BudgetOwnerService[Member]):
    kind = "member"

    def create(self, new: NewMember) -> JsonObject:
        values = {"role": new.role, "is_active": True, **new.columns("workspace")}
        with self._context.change("member", "create", new.name) as (connection, directory):
            self._check_unused(directory, new.name)
            workspace = WorkspaceService(self._context).find(directory, new.workspace)
            return self._view(add(connection, Member, workspace_id=workspace.id, **values), directory)

    def update(self, name: str, wanted: MemberChange) -> JsonObject:
        values = wanted.columns("workspace")
        with self._context.change("member", "update", name) as (connection, directory):
            before = self.find(directory, name)
            if "workspace" in wanted.model_fields_set:
                values["workspace_id"] = WorkspaceService(self._context).find(directory, wanted.workspace).id
            member = change(connection, before, **values)
            if "password_hash" in values or not member.is_active:
                end_member_logins(connection, member)
            for key in directory.keys.values():
                if key.member_id == member.id and not member.is_active:
                    change(connection, key, revoked_us=now_us())
                elif key.member_id == member.id and key.is_admin and member.role != "admin":
                    change(connection, key, is_admin=False)
            if before.role == "admin":
                self._context.require_an_admin(connection)
            return self._view(member, directory)

    def _all(self, directory: AccessSnapshot) -> Iterable[Member]:
        return directory.members.values()

    def _details(self, holder: Member, directory: AccessSnapshot) -> JsonObject:
        return {
            "role": holder.role,
            "workspace": directory.workspaces[holder.workspace_id].name,
            "is_active": holder.is_active,
            "has_password": holder.password_hash is not None,
        }
