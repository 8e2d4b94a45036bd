"""The first page: where the money went, or how to send the first call."""

from fastapi import Request, Response

from counterfoil.api.context import TheDesk
from counterfoil.api.rules import Rule
from counterfoil.console.guard import pages_for
from counterfoil.console.page import ThePage
from counterfoil.console.usage import charts, first_call, tables
from counterfoil.console.usage.selection import RANGES, Choices, Selection
from counterfoil.services import usage_overview

router = pages_for(Rule.OWN)
ROUTERS = (router,)


@router.get("/")
def usage(page: ThePage, desk: TheDesk, request: Request) -> Response:
    selection = Selection.of(page.checked(Choices, page.query))
    found = usage_overview.overview(desk, selection.as_filter(), selection.step)
    if not found.total.parts and not usage_overview.has_had_calls(desk):
        return page.render("usage/first_call.html", clients=first_call.clients(request))
    return page.render(
        "usage/page.html",
        ranges=RANGES,
        selection=selection,
        found=found,
        total=tables.marked(found.total.in_full()),
        charts=charts.of(found, selection),
        tables=tables.of(found, selection),
        calls_read_for_runs=usage_overview.CALLS_READ_FOR_RUNS,
        budgets=usage_overview.budgets(desk),
    )
