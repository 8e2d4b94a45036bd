"""Members. One who leaves is deactivated and never deleted, so that their rows keep an owner."""

from collections.abc import Iterable

from counterfoil.clock import now_us
from counterfoil.services.holders import HolderService
from counterfoil.services.shapes import MemberChange, NewMember
from counterfoil.services.workspaces import WorkspaceService
from counterfoil.store.directory import Directory, Member, add, change, end_logins_of
from counterfoil.wire.jsontext import JsonObject

FIRST_ADMIN = "admin"


class MemberService(HolderService[Member]):
    kind = "member"

    def create(self, new: NewMember) -> JsonObject:
        values = {"role": new.role, "is_active": True, **new.columns("workspace")}
        with self._desk.change("member", "create", new.name) as (connection, directory):
            self._check_unused(directory, new.name)
            workspace = WorkspaceService(self._desk).find(directory, new.workspace)
            return self._view(add(connection, Member, workspace_id=workspace.id, **values), directory)

    def update(self, name: str, wanted: MemberChange) -> JsonObject:
        values = wanted.columns("workspace")
        with self._desk.change("member", "update", name) as (connection, directory):
            before = self.find(directory, name)
            if "workspace" in wanted.model_fields_set:
                values["workspace_id"] = WorkspaceService(self._desk).find(directory, wanted.workspace).id
            member = change(connection, before, **values)
            if "password_hash" in values or not member.is_active:
                end_logins_of(connection, member)
            for key in directory.keys.values():
                if key.member_id == member.id and not member.is_active:
                    change(connection, key, revoked_us=now_us())
                elif key.member_id == member.id and key.is_admin and member.role != "admin":
                    change(connection, key, is_admin=False)
            if before.role == "admin":
                self._desk.keep_an_admin(connection)
            return self._view(member, directory)

    def _all(self, directory: Directory) -> Iterable[Member]:
        return directory.members.values()

    def _details(self, holder: Member, directory: Directory) -> JsonObject:
        return {
            "role": holder.role,
            "workspace": directory.workspaces[holder.workspace_id].name,
            "is_active": holder.is_active,
            "has_password": holder.password_hash is not None,
        }
