"""Routes for logging in with a password, under /api/auth."""

from fastapi import APIRouter, Response

from counterfoil.admin.logins import LoginService
from counterfoil.admin.schemas import Credentials, PasswordChange
from counterfoil.api.context import BackendDep, ContextDep, InfoDep, Json
from counterfoil.api.openapi import returns
from counterfoil.api.permissions import GuardedRoute

router = APIRouter(prefix="/api/auth", tags=["logins"], route_class=GuardedRoute)


@router.post("/login", openapi_extra=returns("Login"))
async def log_in(body: Credentials, backend: BackendDep, context: ContextDep, info: InfoDep) -> Json:
    """Return a login token that is valid for twelve hours."""
    return Json(await backend.authenticator.with_password(info, body.name, lambda: LoginService(context).log_in(body)))


@router.post("/password", openapi_extra=returns("Login"))
async def change_password(body: PasswordChange, backend: BackendDep, context: ContextDep, info: InfoDep) -> Json:
    """Change the password, end all of the member's logins and return a new token."""
    name = context.caller.member_name or ""
    return Json(
        await backend.authenticator.with_password(info, name, lambda: LoginService(context).change_password(body))
    )


@router.post("/logout", status_code=204)
def log_out(context: ContextDep, info: InfoDep) -> Response:
    LoginService(context).log_out(info.credential or "")
    return Response(status_code=204)


@router.get("/me", openapi_extra=returns("Identity"))
def whoami(context: ContextDep) -> Json:
    return Json(LoginService(context).whoami())
