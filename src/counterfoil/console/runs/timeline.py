"""One run, or two side by side."""

from typing import Annotated

from fastapi import Response
from pydantic import BaseModel, Field

from counterfoil.api.context import ContextDep, Json
from counterfoil.api.permissions import Rule
from counterfoil.console.guard import NOT_BY_FOREIGN_LINK, pages_for
from counterfoil.console.page import ThePage, attachment
from counterfoil.console.runs.jobs import files_of
from counterfoil.console.runs.listing import RunListQuery, listed
from counterfoil.formats.recording import encode_recording
from counterfoil.logs.captured_runs import read_captured_run
from counterfoil.logs.query import Text
from counterfoil.runs.timelines import steps
from counterfoil.runs.timelines.comparison import compare
from counterfoil.runs.timelines.runs import read_run

readers = pages_for(Rule.OWN)

Start = Annotated[int, Field(ge=0, le=10**9)]  # so many are left out


class TimelineQuery(BaseModel):
    id: Text
    agent: Text | None = None
    start: Start = 0
    trials_start: Start = 0
    state: Text | None = None  # of the run, as a page that is open has it
    is_full: bool = False  # that page, which so needs no more steps


class CompareQuery(BaseModel):
    a: Text
    b: Text | None = None
    a_agent: Text | None = None
    b_agent: Text | None = None
    a_start: Start = 0
    b_start: Start = 0


@readers.get("/runs/view")
def show_run(page: ThePage, context: ContextDep) -> Response:
    shown = page.checked(TimelineQuery, page.query)
    run = read_run(context, shown.id, shown.agent, shown.start)
    return page.render("runs/view.html", run=run, shown=shown, files=files_of(context, run), page_size=steps.PAGE)


@readers.get("/runs/news")
def show_news(page: ThePage, context: ContextDep) -> Response:
    """For static/runs.js."""
    shown = page.checked(TimelineQuery, page.query)
    run = read_run(context, shown.id, shown.agent, None if shown.is_full else shown.start, shown.state)
    if run.state == shown.state:
        return Json({"is_over": not run.is_live})
    return page.show("runs/news.html", run=run, shown=shown, files=files_of(context, run))


@readers.get("/runs/recording", dependencies=NOT_BY_FOREIGN_LINK)
def download_recording(page: ThePage, context: ContextDep) -> Response:
    run_id = page.checked(TimelineQuery, page.query).id
    return attachment(f"{run_id}.cfr", encode_recording(read_captured_run(context, run_id)))


@readers.get("/runs/compare")
def compare_runs(page: ThePage, context: ContextDep) -> Response:
    chosen = page.checked(CompareQuery, page.query)
    if chosen.b is None:
        run = read_run(context, chosen.a, chosen.a_agent, None)
        return page.render("runs/choose.html", 200, run=run, **listed(context, page.checked(RunListQuery, page.query)))
    runs = (
        read_run(context, chosen.a, chosen.a_agent, chosen.a_start),
        read_run(context, chosen.b, chosen.b_agent, chosen.b_start),
    )
    return page.render("runs/compare.html", runs=runs, found=compare(*runs), chosen=chosen)
