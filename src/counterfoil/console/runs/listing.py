"""Which runs there are."""

from typing import Annotated

from fastapi import Response
from pydantic import BaseModel, Field

from counterfoil.api.context import TheDesk
from counterfoil.api.rules import Rule
from counterfoil.console.guard import pages_for
from counterfoil.console.page import ThePage
from counterfoil.services.desk import Desk
from counterfoil.services.jobs.jobs import JobService
from counterfoil.services.jobs.shapes import JobQuery
from counterfoil.services.log_query import Text
from counterfoil.services.timelines import listing
from counterfoil.store.jobs.rows import Status

readers = pages_for(Rule.OWN)

_JOBS = 10  # on a page


class Choices(BaseModel):
    find: Text | None = None
    status: Status | None = None
    page: Annotated[int, Field(ge=1, le=10**6)] = 1  # of the jobs
    before: Annotated[int, Field(ge=1, le=2**62)] | None = None  # of the other runs


def listed(desk: Desk, choices: Choices) -> dict[str, object]:
    """What templates/runs/tables.html shows."""
    find, service = (choices.find or "").strip(), JobService(desk)
    query = JobQuery(correlation_id=find or None, status=choices.status, page=choices.page, page_size=_JOBS)
    jobs = service.listing(query)
    if find and not jobs["total"]:
        jobs = service.listing(query.model_copy(update={"correlation_id": None}), job_id=find)
    runs = listing.starting_with(desk, find) if find else listing.newest(desk, choices.before)
    return {"choices": choices, "jobs": jobs, "listing": runs, "limits": listing}


@readers.get("/runs")
def list_runs(page: ThePage, desk: TheDesk) -> Response:
    return page.render("runs/list.html", 200, **listed(desk, page.checked(Choices, page.query)))
