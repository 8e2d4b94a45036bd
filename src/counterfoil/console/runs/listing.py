"""Which runs there are."""

from typing import Annotated

from fastapi import Response
from pydantic import BaseModel, Field

from counterfoil.access.context import ServiceContext
from counterfoil.api.context import ContextDep
from counterfoil.api.permissions import Rule
from counterfoil.console.guard import pages_for
from counterfoil.console.page import ThePage
from counterfoil.logs.query import Text
from counterfoil.runs.schemas import JobQuery
from counterfoil.runs.service import JobService
from counterfoil.runs.timelines import listing
from counterfoil.store.jobs.rows import Status

readers = pages_for(Rule.OWN)

_JOBS = 10  # on a page


class RunListQuery(BaseModel):
    find: Text | None = None
    status: Status | None = None
    page: Annotated[int, Field(ge=1, le=10**6)] = 1  # of the jobs
    before: Annotated[int, Field(ge=1, le=2**62)] | None = None  # of the other runs


def listed(context: ServiceContext, choices: RunListQuery) -> dict[str, object]:
    """What templates/runs/tables.html shows."""
    find, service = (choices.find or "").strip(), JobService(context)
    query = JobQuery(correlation_id=find or None, status=choices.status, page=choices.page, page_size=_JOBS)
    jobs = service.listing(query)
    if find and not jobs["total"]:
        jobs = service.listing(query.model_copy(update={"correlation_id": None}), job_id=find)
    runs = listing.starting_with(context, find) if find else listing.newest(context, choices.before)
    return {"choices": choices, "jobs": jobs, "listing": runs, "limits": listing}


@readers.get("/runs")
def list_runs(page: ThePage, context: ContextDep) -> Response:
    return page.render("runs/list.html", 200, **listed(context, page.checked(RunListQuery, page.query)))
