"""What a page's route is given, and how it answers.

Files, which no browser may take for a page whoever wrote and named them.
"""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Annotated, TypeVar

from fastapi import Depends, Request, Response
from fastapi.responses import RedirectResponse, StreamingResponse
from jinja2 import Environment
from pydantic import BaseModel, ValidationError

from counterfoil.api.context import Backend, Json
from counterfoil.api.permissions import Rule
from counterfoil.console.formatting import link, predicate, said_of_field
from counterfoil.console.session import Session
from counterfoil.core.errors import HttpError
from counterfoil.records.record import Caller

Shape = TypeVar("Shape", bound=BaseModel)


class Page:
    """Templates have it as `page`."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self.backend: Backend = request.app.state.backend
        self.path: str = request.scope["path"]
        self.query = {name: value for name, value in request.query_params.items() if value}

    @cached_property
    def session(self) -> Session:
        return Session(self._request)

    @cached_property
    def caller(self) -> Caller | None:
        return self.session.caller()

    @property
    def form(self) -> dict[str, str]:
        """As it was posted, blank fields included."""
        form: dict[str, str] = self._request.state.form
        return form

    @property
    def theme(self) -> str | None:
        chosen = self._request.cookies.get("counterfoil_theme")
        return chosen if chosen in ("light", "dark") else None

    @property
    def lacks_password(self) -> bool:
        return (
            self.caller is not None and self.caller.member_id in self.backend.access_cache.principals.without_password
        )

    def may(self, rule: str) -> bool:
        """By the name of a `Rule`, so that a page offers only what its reader can do."""
        return self.caller is not None and Rule[rule].admits(self.caller)

    def here(self, **changes: object) -> str:
        """This page's address, with other parameters. None takes one away."""
        return link(self.path, **(self.query | {"saved": None} | changes))

    def checked(self, shape: type[Shape], fields: Mapping[str, object]) -> Shape:
        try:
            return shape.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]  # its value is left out: it may be a password
            field, reason = "".join(map(str, problem["loc"][:1])), predicate(problem["type"], problem["msg"])
            named = f"`{field}` {reason}." if field else f"This {reason}."
            raise HttpError(422, "invalid_request", named, param=field or None) from None

    def render(self, template: str, /, status: int = 200, **values: object) -> Response:
        return Response(self._html(template, values), status, media_type="text/html")

    def go(self, address: str) -> Response:
        return Json({"go": address}) if self._is_scripted else RedirectResponse(address, 303)

    def show(self, fragment: str, /, **values: object) -> Response:
        """After a form, what can be shown only once, such as a new key."""
        if self._is_scripted:
            return Json({"html": self._html(fragment, values).decode()})
        return self.render("result.html", 200, fragment=fragment, **values)

    def refuse(self, error: HttpError) -> Response:
        """A form stays as it was typed, and shows the reason."""
        if self._is_scripted:
            return Json({"error": error.message, "field": error.param, "of_field": said_of_field(error)})
        return self.render("error.html", error.status, error=error)

    @property
    def _is_scripted(self) -> bool:
        return "x-console-script" in self._request.headers

    def _html(self, template: str, values: Mapping[str, object]) -> bytes:
        templates: Environment = self._request.app.state.templates
        return templates.get_template(template).render(values, page=self).encode(errors="replace")


async def _page(request: Request) -> Page:
    return Page(request)


ThePage = Annotated[Page, Depends(_page)]


_UNSAFE = re.compile(r"[^A-Za-z0-9_.-]+")


def attachment(name: str, chunks: Iterable[bytes]) -> StreamingResponse:
    headers = {"content-disposition": f'attachment; filename="{_UNSAFE.sub("_", name)[-120:]}"'}
    return StreamingResponse(chunks, 200, headers, "application/octet-stream")
