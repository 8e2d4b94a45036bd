"""/api/members."""

from counterfoil.admin.members import MemberService
from counterfoil.admin.schemas import MemberChange, NewMember
from counterfoil.api.context import Json, TheDesk
from counterfoil.api.holders import holder_router

router = holder_router("/api/members", MemberService)


@router.post("")
def create_member(new: NewMember, context: TheDesk) -> Json:
    return Json(MemberService(context).create(new))


@router.patch("/{name}")
def change_member(name: str, wanted: MemberChange, context: TheDesk) -> Json:
    """`is_active: false` revokes the member's keys and ends their logins."""
    return Json(MemberService(context).update(name, wanted))
