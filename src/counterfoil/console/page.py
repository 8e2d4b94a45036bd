"""The `Page` object that every console route receives, and file downloads."""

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
from counterfoil.console.formatting import field_message, link, reword_validation_error
from counterfoil.console.session import Session
from counterfoil.core.errors import HttpError
from counterfoil.records.record import Caller

_UNSAFE_IN_FILE_NAMES = re.compile(r"[^A-Za-z0-9_.-]+")
Model = TypeVar("Model", bound=BaseModel)


class Page:
    """One request for a console page, with the ways to respond to it. Templates see it as `page`."""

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
        """The posted form, including blank fields."""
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
        """Return whether the caller passes the `Rule` of that name, so that a page offers only what they can do."""
        return self.caller is not None and Rule[rule].admits(self.caller)

    def here(self, **changes: object) -> str:
        """Return this page's URL with some parameters changed. None removes one."""
        return link(self.path, **(self.query | {"saved": None} | changes))

    def validate(self, model: type[Model], fields: Mapping[str, object]) -> Model:
        """Parse `fields` into `model`. Raise `HttpError` (422), naming the first invalid field."""
        try:
            return model.model_validate(fields)
        except ValidationError as error:
            problem = error.errors()[0]  # its value is left out: it may be a password
            field, reason = (
                "".join(map(str, problem["loc"][:1])),
                reword_validation_error(problem["type"], problem["msg"]),
            )
            named = f"`{field}` {reason}." if field else f"This {reason}."
            raise HttpError(422, "invalid_request", named, param=field or None) from None

    def render(self, template: str, /, status: int = 200, **values: object) -> Response:
        return Response(self._html(template, values), status, media_type="text/html")

    def redirect(self, url: str) -> Response:
        """Send the browser to `url`."""
        return Json({"go": url}) if self._is_scripted else RedirectResponse(url, 303)

    def show(self, fragment: str, /, **values: object) -> Response:
        """Respond to a form with an HTML fragment, for a result that is shown only once, such as a new key."""
        if self._is_scripted:
            return Json({"html": self._html(fragment, values).decode()})
        return self.render("result.html", 200, fragment=fragment, **values)

    def show_error(self, error: HttpError) -> Response:
        """Respond with an error. A form that was sent by script keeps what the user typed."""
        if self._is_scripted:
            return Json({"error": error.message, "field": error.param, "field_message": field_message(error)})
        return self.render("error.html", error.status, error=error)

    @property
    def _is_scripted(self) -> bool:
        return "x-console-script" in self._request.headers

    def _html(self, template: str, values: Mapping[str, object]) -> bytes:
        templates: Environment = self._request.app.state.templates
        return templates.get_template(template).render(values, page=self).encode(errors="replace")


async def _page(request: Request) -> Page:
    return Page(request)


PageDep = Annotated[Page, Depends(_page)]


def attachment(name: str, chunks: Iterable[bytes]) -> StreamingResponse:
    """Return a download that a browser never renders as a page, whoever wrote or named the file."""
    headers = {"content-disposition": f'attachment; filename="{_UNSAFE_IN_FILE_NAMES.sub("_", name)[-120:]}"'}
    return StreamingResponse(chunks, 200, headers, "application/octet-stream")
