"""The Usage page, which is the console's home. Before the first call, it shows how to send one."""

from fastapi import Request, Response

from counterfoil.api.context import ContextDep
from counterfoil.api.permissions import Rule
from counterfoil.billing import usage as usage_overview
from counterfoil.console.guard import pages_for
from counterfoil.console.page import PageDep
from counterfoil.console.usage import charts, first_call
from counterfoil.console.usage.selection import RANGES, Selection, UsagePageQuery

router = pages_for(Rule.OWN)
ROUTERS = (router,)


@router.get("/")
def usage(page: PageDep, context: ContextDep, request: Request) -> Response:
    selection = Selection.from_query(page.validate(UsagePageQuery, page.query))
    result = usage_overview.overview(context, selection.as_filter(), selection.step)
    if not result.total.parts and not usage_overview.has_had_calls(context):
        return page.render("usage/first_call.html", clients=first_call.clients(request))
    return page.render(
        "usage/page.html",
        ranges=RANGES,
        selection=selection,
        result=result,
        total=charts.with_estimate_flag(result.total.detailed()),
        charts=charts.build_charts(result, selection),
        tables=charts.build_tables(result, selection),
        calls_read_for_runs=usage_overview.CALLS_READ_FOR_RUNS,
        budgets=usage_overview.budgets(context),
    )
