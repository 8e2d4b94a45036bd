"""/api/members."""

from counterfoil.api.context import Json, TheDesk
from counterfoil.api.holders import holder_router
from counterfoil.services.members import MemberService
from counterfoil.services.shapes import MemberChange, NewMember

router = holder_router("/api/members", MemberService)


@router.post("")
def create_member(new: NewMember, desk: TheDesk) -> Json:
    return Json(MemberService(desk).create(new))


@router.patch("/{name}")
def change_member(name: str, wanted: MemberChange, desk: TheDesk) -> Json:
    """`is_active: false` revokes the member's keys and ends their logins."""
    return Json(MemberService(desk).update(name, wanted))
