"""What a caller may see. Every service asks here, and nothing else decides it."""

from dataclasses import replace

from counterfoil.records.record import Caller
from counterfoil.store.access.directory import BudgetOwner, Key, Member
from counterfoil.store.logs.filters import LogFilter

# Whoever runs a command on the server has the database anyway.
OPERATOR = Caller(role="admin", auth_method="local")


def sees_everything(caller: Caller) -> bool:
    return caller.role in ("admin", "auditor")


def visible_rows(caller: Caller, wanted: LogFilter) -> LogFilter:
    if sees_everything(caller):
        return wanted
    return replace(wanted, equal={**wanted.equal, **own(caller)}, with_audit=False)


def own(caller: Caller) -> dict[str, object]:
    """The columns that a call, a job or an archive must match for the caller to see it."""
    if sees_everything(caller):
        return {}
    return {"member_id": caller.member_id} if caller.role == "member" else {"key_id": caller.key_id}


def sees(caller: Caller, holder: BudgetOwner) -> bool:
    """A workspace's spend is the sum of other people's, so no member sees that."""
    if sees_everything(caller):
        return True
    if isinstance(holder, Key):
        return holder.member_id == caller.member_id if caller.role == "member" else holder.id == caller.key_id
    return isinstance(holder, Member) and caller.role == "member" and holder.id == caller.member_id
