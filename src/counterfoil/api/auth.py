"""/api/auth."""

from fastapi import APIRouter, Response

from counterfoil.admin.logins import LoginService
from counterfoil.admin.schemas import Credentials, PasswordChange
from counterfoil.api.context import BackendDep, ContextDep, InfoDep, Json
from counterfoil.api.permissions import GuardedRoute

router = APIRouter(prefix="/api/auth", tags=["logins"], route_class=GuardedRoute)


@router.post("/login")
async def log_in(given: Credentials, backend: BackendDep, context: ContextDep, info: InfoDep) -> Json:
    """Gives a token for twelve hours."""
    return Json(
        await backend.authenticator.with_password(info, given.name, lambda: LoginService(context).log_in(given))
    )


@router.post("/password")
async def change_password(given: PasswordChange, backend: BackendDep, context: ContextDep, info: InfoDep) -> Json:
    """Ends all of the member's logins, and gives a new token."""
    name = context.caller.member_name or ""
    return Json(
        await backend.authenticator.with_password(info, name, lambda: LoginService(context).change_password(given))
    )


@router.post("/logout", status_code=204)
def log_out(context: ContextDep, info: InfoDep) -> Response:
    LoginService(context).log_out(info.credential or "")
    return Response(status_code=204)


@router.get("/me")
def whoami(context: ContextDep) -> Json:
    return Json(LoginService(context).whoami())
