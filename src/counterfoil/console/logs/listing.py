"""A tab's rows, and those that come in while it is open."""

from typing import Annotated

from fastapi import Query, Response

from counterfoil.api.context import ContextDep
from counterfoil.api.permissions import Rule
from counterfoil.console.guard import pages_for
from counterfoil.console.logs.selection import LABELS, TABS, Selection
from counterfoil.console.logs.transcript import glimpse
from counterfoil.console.page import ThePage
from counterfoil.core.errors import HttpError
from counterfoil.logs.service import ROWS_SCANNED, BrowseQuery, LogBrowser

router = pages_for(Rule.OWN)


@router.get("/logs")
def list_rows(page: ThePage, context: ContextDep) -> Response:
    selection, browser = Selection.of(page), LogBrowser(context.database, context.caller)
    paging = {name: page.query[name] for name in ("cursor", "before_cursor", "limit") if name in page.query}
    try:
        query = page.checked(BrowseQuery, selection.parameters | paging)
        sheet, total, problem = browser.page(query, scans_all="scan" in page.query), browser.total(query), None
    except HttpError as error:  # shown beside the filters, where it can be put right
        sheet, total, problem = None, None, error
    return page.render(
        "logs/list.html",
        problem.status if problem else 200,
        selection=selection,
        sheet=sheet,
        total=total,
        problem=problem,
        tabs=TABS,
        labels=LABELS,
        rows_scanned=ROWS_SCANNED,
        glimpse=glimpse,
    )


@router.get("/logs/tail")
def tail(page: ThePage, context: ContextDep, after_id: Annotated[int, Query(ge=0, lt=2**63)]) -> Response:
    """A reader who has fallen behind skips to the newest rows."""
    selection, browser = Selection.of(page), LogBrowser(context.database, context.caller)
    query = page.checked(BrowseQuery, selection.parameters)
    news = browser.written_since(query, after_id)
    sheet = news or browser.page(query)
    return page.show("logs/table.html", selection=selection, sheet=sheet, skips=news is None, glimpse=glimpse)
