"""/api/auth."""

from fastapi import APIRouter, Response

from counterfoil.api.context import Json, TheBackend, TheDesk, TheVisit
from counterfoil.api.guard import GuardedRoute
from counterfoil.services.logins import LoginService
from counterfoil.services.shapes import Credentials, PasswordChange

router = APIRouter(prefix="/api/auth", tags=["logins"], route_class=GuardedRoute)


@router.post("/login")
async def log_in(given: Credentials, backend: TheBackend, desk: TheDesk, visit: TheVisit) -> Json:
    """Gives a token for twelve hours."""
    return Json(await backend.door.with_password(visit, given.name, lambda: LoginService(desk).log_in(given)))


@router.post("/password")
async def change_password(given: PasswordChange, backend: TheBackend, desk: TheDesk, visit: TheVisit) -> Json:
    """Ends all of the member's logins, and gives a new token."""
    name = desk.caller.member_name or ""
    return Json(await backend.door.with_password(visit, name, lambda: LoginService(desk).change_password(given)))


@router.post("/logout", status_code=204)
def log_out(desk: TheDesk, visit: TheVisit) -> Response:
    LoginService(desk).log_out(visit.credential or "")
    return Response(status_code=204)


@router.get("/me")
def whoami(desk: TheDesk) -> Json:
    return Json(LoginService(desk).whoami())
