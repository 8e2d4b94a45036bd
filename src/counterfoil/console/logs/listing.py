"""Lists the rows of one tab, and new rows as they arrive."""

from typing import Annotated

from fastapi import Query, Response

from counterfoil.api.context import ContextDep
from counterfoil.api.permissions import Rule
from counterfoil.console.guard import pages_for
from counterfoil.console.logs.selection import LABELS, TABS, Selection
from counterfoil.console.logs.transcript import preview
from counterfoil.console.page import PageDep
from counterfoil.core.errors import HttpError
from counterfoil.logs.service import ROWS_SCANNED, BrowseQuery, LogBrowser

router = pages_for(Rule.OWN)


@router.get("/logs")
def list_rows(page: PageDep, context: ContextDep) -> Response:
    selection, browser = Selection.from_page(page), LogBrowser(context.database, context.caller)
    paging = {name: page.query[name] for name in ("cursor", "before_cursor", "limit") if name in page.query}
    try:
        query = page.validate(BrowseQuery, selection.parameters | paging)
        results, total, problem = browser.page(query, scans_all="scan" in page.query), browser.total(query), None
    except HttpError as error:  # shown beside the filters, where the user can correct it
        results, total, problem = None, None, error
    return page.render(
        "logs/list.html",
        problem.status if problem else 200,
        selection=selection,
        results=results,
        total=total,
        problem=problem,
        tabs=TABS,
        labels=LABELS,
        rows_scanned=ROWS_SCANNED,
        preview=preview,
    )


@router.get("/logs/tail")
def tail(page: PageDep, context: ContextDep, after_id: Annotated[int, Query(ge=0, lt=2**63)]) -> Response:
    """Return the rows written after `after_id`. A browser that has fallen too far behind skips to the newest."""
    selection, browser = Selection.from_page(page), LogBrowser(context.database, context.caller)
    query = page.validate(BrowseQuery, selection.parameters)
    new_rows = browser.written_since(query, after_id)
    results = new_rows or browser.page(query)
    return page.show("logs/table.html", selection=selection, results=results, skips=new_rows is None, preview=preview)
