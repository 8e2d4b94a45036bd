"""Checks who may use each page, and reads its form."""

from collections.abc import Callable, Coroutine
from typing import Any
from urllib.parse import parse_qsl

from fastapi import APIRouter, Depends, Request, Response
from fastapi.routing import APIRoute

from counterfoil.api.errors import as_http_error
from counterfoil.api.permissions import Rule, read_limited_body
from counterfoil.console.formatting import link
from counterfoil.console.page import Page, PageDep
from counterfoil.core.errors import HttpError, Rejection
from counterfoil.records.record import Caller

_MAX_FORM_BYTES = 1 << 20


class PageRoute(APIRoute):
    """A console route that checks its rule and form token first. A refused change leaves an audit row."""

    rule: Rule

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def guarded(request: Request) -> Response:
            page, state = Page(request), request.state
            state.info.route, state.success_status = self.path_format, 200
            await page.session.refresh()
            if (caller := page.caller) is None and self.rule is not Rule.ANYONE:
                return page.redirect(link("/login", next=page.here() if request.method == "GET" else None))
            state.caller, state.info.credential = caller or Caller(), page.session.token or None
            try:
                if request.method != "GET":
                    state.form = await self._form(request, page)
                if not self.rule.admits(state.caller):
                    raise HttpError(403, "permission_denied", f"This needs {self.rule.value}.")
                return await handle(request)
            except Rejection:
                raise  # the authenticator has recorded it
            except Exception as raised:
                error = as_http_error(raised, state.info.path)
                if caller and (error.status == 403 or request.method != "GET"):
                    page.backend.refusals.record_refused_operation(state.info, caller, error)
                raise

        return guarded

    async def _form(self, request: Request, page: Page) -> dict[str, str]:
        page.session.check_origin()
        body = await read_limited_body(request, _MAX_FORM_BYTES)
        form = dict(parse_qsl(body.decode(errors="replace"), keep_blank_values=True))
        given = form.pop("form_token", "")
        if self.rule is not Rule.ANYONE:
            page.session.check_form_token(given)
        return form


async def _check_origin(page: PageDep) -> None:
    page.session.check_origin()


# For a GET that leaves an audit row, which another site could otherwise trigger in the user's name.
SAME_ORIGIN_ONLY = (Depends(_check_origin),)


def pages_for(rule: Rule) -> APIRouter:
    """Return a router whose pages need `rule`. Any request but a GET must carry the session's form token."""
    return APIRouter(route_class=type("PageRoute", (PageRoute,), {"rule": rule}))
