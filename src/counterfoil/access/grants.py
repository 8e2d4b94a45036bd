"""What each credential stands for, worked out once for each change to the directory."""

from dataclasses import dataclass

from msgspec.structs import replace

from counterfoil.budget import RUN_PREFIX, AccountId, Budget, Cap
from counterfoil.records.record import Caller, Role
from counterfoil.store.directory import Directory, Holder, Key, Member
from counterfoil.store.jobs.leases import Lease


def cap_of(holder: Holder) -> Cap:
    return Cap(holder.kind, holder.name, holder.account, holder.cap)


@dataclass(frozen=True, slots=True)
class KeyGrant:
    caller: Caller
    key: Key
    caps: tuple[Cap, ...]
    lease: Lease | None = None  # set if it is a trial that calls, on the account of this key


@dataclass(frozen=True, slots=True)
class LoginGrant:
    caller: Caller
    expires_us: int


class Grants:
    def __init__(self, directory: Directory) -> None:
        self.stopped_runs = directory.stopped_runs
        self.without_password = {each.id for each in directory.members.values() if each.password_hash is None}
        self.by_key_id = {key.id: _key_grant(key, directory) for key in directory.keys.values()}
        self.by_hash: dict[str, KeyGrant | LoginGrant] = {
            grant.key.key_hash: grant for grant in self.by_key_id.values()
        }
        self.by_lease = {
            lease.token_hash: _lease_grant(lease, self.by_key_id[lease.key_id])
            for lease in directory.leases
            if lease.key_id in self.by_key_id
        }
        self.by_hash |= self.by_lease
        for login in directory.logins:
            self.by_hash[login.token_hash] = LoginGrant(logged_in(directory.members[login.member_id]), login.expires_us)


def logged_in(member: Member) -> Caller:
    return Caller(member.workspace_id, member.id, member.name, role=member.role, auth_method="password")


def _key_grant(key: Key, directory: Directory) -> KeyGrant:
    member = directory.members[key.member_id]
    role: Role = "key" if member.role == "admin" and not key.is_admin else member.role
    caller = Caller(member.workspace_id, member.id, member.name, key.id, key.name, role, tags=tuple(key.tags))
    return KeyGrant(caller, key, tuple(map(cap_of, (key, member, directory.workspaces[member.workspace_id]))))


def _lease_grant(lease: Lease, submitter: KeyGrant) -> KeyGrant:
    caps = [
        Cap(kind, name, AccountId(RUN_PREFIX + name, 0), Budget(amount))
        for kind, name, amount in (
            ("trial", f"{lease.job_id}/{lease.trial_id}", lease.trial_budget),
            ("job", lease.job_id, lease.job_budget),
        )
        if amount is not None
    ]
    role: Role = "auditor" if submitter.caller.role == "auditor" else "key"
    caller = replace(submitter.caller, role=role, auth_method="lease")
    return KeyGrant(caller, submitter.key, (*caps, *submitter.caps), lease)
