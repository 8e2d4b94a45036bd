"""Builds the console application. Its security headers keep users' text from running as script."""

import hashlib
from pathlib import Path

from fastapi import FastAPI, Request, Response
from fastapi.staticfiles import StaticFiles
from jinja2 import Environment, PackageLoader, StrictUndefined
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from counterfoil.api.app import bare_app
from counterfoil.api.backend import Backend
from counterfoil.api.errors import as_http_error, handle_errors
from counterfoil.console import (
    adjustments,
    alerts,
    budgets,
    device_logins,
    evidence,
    formatting,
    keys,
    legal_holds,
    logs,
    members,
    providers,
    reconcile,
    reports,
    run_lists,
    runs,
    scores,
    settings,
    sign_in,
    single_sign_on,
    statements,
    usage,
)
from counterfoil.console.forms import show_error
from counterfoil.core.errors import HttpError
from counterfoil.records.scores import format_score, in_words, short_score

_SECTIONS = (
    sign_in,
    single_sign_on,
    device_logins,
    usage,
    logs,
    adjustments,
    run_lists,
    runs,
    reports,
    scores,
    statements,
    reconcile,
    evidence,
    keys,
    members,
    budgets,
    providers,
    settings,
    alerts,
    legal_holds,
)
_STATIC = Path(__file__).with_name("static")
_CONTENT_SECURITY_POLICY = (
    b"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    b"form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = (
    (b"content-security-policy", _CONTENT_SECURITY_POLICY),
    (b"x-content-type-options", b"nosniff"),
    (b"x-frame-options", b"DENY"),
    (b"referrer-policy", b"same-origin"),
    (b"cross-origin-resource-policy", b"same-origin"),
)


def build_pages(backend: Backend) -> FastAPI:
    """Return the application with all pages and static files."""
    app = bare_app(backend)
    app.state.static = _static_url()
    app.state.templates = _templates(app.state.static)
    handle_errors(app, _error_page)
    for section in _SECTIONS:
        for router in section.ROUTERS:
            app.router.routes += router.routes  # `include_router` would build each again
    app.mount("/static/{digest}", StaticFiles(directory=_STATIC))  # any digest: another node may have sent the page
    return app


def build_console(backend: Backend) -> ASGIApp:
    """Return the pages, with security and caching headers on every response."""
    pages = build_pages(backend)

    async def console(scope: Scope, receive: Receive, send: Send) -> None:
        caching = b"max-age=31536000" if scope["path"].startswith(f"{pages.state.static}/") else b"no-store"

        async def send_guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *_HEADERS, (b"cache-control", caching)]
            await send(message)

        await pages(scope, receive, send_guarded)

    return console


def _static_url() -> str:
    """Return a URL prefix that changes with the files' content, so that browsers can cache them."""
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(_STATIC.iterdir())))
    return f"/static/{digest.hexdigest()[:12]}"


def _templates(static: str) -> Environment:
    templates = Environment(
        loader=PackageLoader("counterfoil.console"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        auto_reload=False,
    )
    filters = *formatting.FILTERS, format_score, in_words, short_score
    templates.filters.update({each.__name__: each for each in filters})
    templates.globals.update(link=formatting.link, key_filter=formatting.key_filter)
    templates.globals.update(nothing=formatting.NOTHING, static=static)
    templates.globals.update(trials_per_page=runs.TRIALS_PER_PAGE, finding_labels=run_lists.FINDING_LABELS)
    return templates


async def _error_page(request: Request, raised: Exception) -> Response:
    if isinstance(raised, HTTPException) and raised.status_code == 404:
        raised = HttpError(404, "unknown_page", "There is no such page.")
    return show_error(request, as_http_error(raised, request.scope["path"]))
