"""Decides what a caller may see. Every service uses these rules."""

from dataclasses import replace

from counterfoil.records.record import Caller
from counterfoil.store.access.directory import BudgetOwner, Key, Member
from counterfoil.store.logs.filters import LogFilter

# Whoever runs a command on the server has the database anyway.
OPERATOR = Caller(role="admin", auth_method="local")


def sees_everything(caller: Caller) -> bool:
    return caller.role in ("admin", "auditor")


def visible_rows(caller: Caller, log_filter: LogFilter) -> LogFilter:
    """Narrow a filter to the log rows that the caller may see."""
    if sees_everything(caller):
        return log_filter
    return replace(log_filter, equal={**log_filter.equal, **own(caller)}, with_restricted=False)


def own(caller: Caller) -> dict[str, object]:
    """Return the column values that a call, job or archive must have for the caller to see it."""
    if sees_everything(caller):
        return {}
    return {"member_id": caller.member_id} if caller.role == "member" else {"key_id": caller.key_id}


def sees(caller: Caller, owner: BudgetOwner) -> bool:
    """Return whether the caller may see a key, member or workspace. A workspace includes other people's spend."""
    if sees_everything(caller):
        return True
    if isinstance(owner, Key):
        return owner.member_id == caller.member_id if caller.role == "member" else owner.id == caller.key_id
    return isinstance(owner, Member) and caller.role == "member" and owner.id == caller.member_id
