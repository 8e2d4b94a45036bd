"""What each credential stands for, worked out once for each change to the directory."""

from dataclasses import dataclass

from counterfoil.budget import Cap
from counterfoil.records.record import Caller, Role
from counterfoil.store.directory import Directory, Holder, Key, Member


def cap_of(holder: Holder) -> Cap:
    return Cap(holder.kind, holder.name, holder.account, holder.cap)


@dataclass(frozen=True, slots=True)
class KeyGrant:
    caller: Caller
    key: Key
    caps: tuple[Cap, ...]


@dataclass(frozen=True, slots=True)
class LoginGrant:
    caller: Caller
    expires_us: int


class Grants:
    def __init__(self, directory: Directory) -> None:
        self.stopped_runs = directory.stopped_runs
        self.by_key_id = {key.id: _key_grant(key, directory) for key in directory.keys.values()}
        self.by_hash: dict[str, KeyGrant | LoginGrant] = {
            grant.key.key_hash: grant for grant in self.by_key_id.values()
        }
        for login in directory.logins:
            self.by_hash[login.token_hash] = LoginGrant(logged_in(directory.members[login.member_id]), login.expires_us)


def logged_in(member: Member) -> Caller:
    return Caller(member.workspace_id, member.id, member.name, role=member.role, auth_method="password")


def _key_grant(key: Key, directory: Directory) -> KeyGrant:
    member = directory.members[key.member_id]
    role: Role = "key" if member.role == "admin" and not key.is_admin else member.role
    caller = Caller(member.workspace_id, member.id, member.name, key.id, key.name, role, tags=tuple(key.tags))
    return KeyGrant(caller, key, tuple(map(cap_of, (key, member, directory.workspaces[member.workspace_id]))))
