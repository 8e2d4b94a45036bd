"""Signing in and out, and one's own password."""

import asyncio
import re

from fastapi import Response

from counterfoil.admin.logins import LoginService, use_setup_link
from counterfoil.admin.schemas import Credentials, FirstPassword, PasswordChange
from counterfoil.api.context import ContextDep, InfoDep
from counterfoil.api.permissions import Rule
from counterfoil.console.guard import pages_for
from counterfoil.console.page import ThePage
from counterfoil.core.errors import HttpError, Rejection

anyone, signed_in = ROUTERS = pages_for(Rule.ANYONE), pages_for(Rule.LOGIN)

_OUR_PATH = re.compile(r"/(?![/\\])[!-~]*")


@anyone.get("/login")
async def sign_in_page(page: ThePage, context: ContextDep, info: InfoDep) -> Response:
    authenticator, secret, problem = page.backend.authenticator, page.backend.secret, None
    if (token := page.query.get("token")) and not page.caller:
        try:
            login = await authenticator.with_password(info, "", lambda: use_setup_link(context, secret, token))
            return page.session.begin(page.go("/"), login["token"])
        except Rejection as refusal:
            problem = refusal.message
    if page.caller:
        return page.go(_ours(page.query.get("next", "")))
    return page.render("login.html", problem=problem)


@anyone.post("/login")
async def sign_in(page: ThePage, context: ContextDep, info: InfoDep) -> Response:
    onward = _ours(page.form.pop("next", ""))
    given = page.checked(Credentials, page.form)
    login = await page.backend.authenticator.with_password(
        info, given.name, lambda: LoginService(context).log_in(given)
    )
    return page.session.begin(page.go(onward), login["token"])


@signed_in.post("/logout")
def sign_out(page: ThePage, context: ContextDep) -> Response:
    LoginService(context).log_out(page.session.token)
    return page.session.end(page.go("/login"))


@signed_in.get("/account")
def account(page: ThePage, context: ContextDep) -> Response:
    return page.render("account.html", me=LoginService(context).whoami())


@signed_in.post("/account/password")
async def set_password(page: ThePage, context: ContextDep, info: InfoDep) -> Response:
    if page.form.pop("repeated_password", None) != page.form.get("new_password"):
        raise HttpError(422, "invalid_request", "The two new passwords differ.", param="repeated_password")
    logins, name = LoginService(context), context.caller.member_name or ""
    if page.lacks_password:
        login = await asyncio.to_thread(logins.set_first_password, page.checked(FirstPassword, page.form))
    else:
        given = page.checked(PasswordChange, page.form)
        login = await page.backend.authenticator.with_password(info, name, lambda: logins.change_password(given))
    return page.session.begin(page.go("/account?saved=1"), login["token"])


def _ours(address: str) -> str:
    return address if _OUR_PATH.fullmatch(address) else "/"
