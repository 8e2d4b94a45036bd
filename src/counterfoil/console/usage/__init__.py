"""The first page: where the money went, or how to send the first call."""

from fastapi import Request, Response

from counterfoil.api.context import ContextDep
from counterfoil.api.permissions import Rule
from counterfoil.billing import usage as usage_overview
from counterfoil.console.guard import pages_for
from counterfoil.console.page import ThePage
from counterfoil.console.usage import charts, first_call, tables
from counterfoil.console.usage.selection import RANGES, Selection, UsagePageQuery

router = pages_for(Rule.OWN)
ROUTERS = (router,)


@router.get("/")
def usage(page: ThePage, context: ContextDep, request: Request) -> Response:
    selection = Selection.of(page.checked(UsagePageQuery, page.query))
    found = usage_overview.overview(context, selection.as_filter(), selection.step)
    if not found.total.parts and not usage_overview.has_had_calls(context):
        return page.render("usage/first_call.html", clients=first_call.clients(request))
    return page.render(
        "usage/page.html",
        ranges=RANGES,
        selection=selection,
        found=found,
        total=tables.marked(found.total.detailed()),
        charts=charts.of(found, selection),
        tables=tables.of(found, selection),
        calls_read_for_runs=usage_overview.CALLS_READ_FOR_RUNS,
        budgets=usage_overview.budgets(context),
    )
