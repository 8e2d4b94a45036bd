"""The lists of jobs and runs, and the fields that sort and filter those and a job's trials."""

from dataclasses import replace
from decimal import Decimal
from types import MappingProxyType
from typing import Annotated, Self, cast

from fastapi import Response
from pydantic import AfterValidator, BaseModel, Field, model_validator

from counterfoil.access.context import ServiceContext, own
from counterfoil.api.context import ContextDep, Json
from counterfoil.api.permissions import Rule
from counterfoil.console.editing import takes
from counterfoil.console.page import PageDep, pages_for
from counterfoil.core import money
from counterfoil.logs.query import ScoreCondition, Text
from counterfoil.records.scores import ScoreFilter
from counterfoil.runs.reports import superseded_trials, with_report_scores
from counterfoil.runs.schemas import JobQuery
from counterfoil.runs.service import JobService
from counterfoil.runs.timelines import listing
from counterfoil.runs.timelines.indexing import refresh
from counterfoil.runs.timelines.reviews import scope_of
from counterfoil.store.jobs.rows import Status
from counterfoil.store.run_index.ranking import ANY_KIND, Order, Ranking
from counterfoil.wire.jsontext import JsonObject

router = pages_for(Rule.OWN)
ROUTERS = (router,)

FINDING_LABELS = MappingProxyType(
    {
        "loop": "Loop",
        "tool_errors": "Tool errors",
        "cache_miss": "Cache misses",
        "context_growth": "Context growth",
        "cut_output": "Truncated output",
        "secret": "Secret",
        "cheating": "Cheating",
    }
)
Start = Annotated[int, Field(ge=0, le=10**9)]  # how many items to skip

_JOBS_PER_PAGE = 10


def _known_order(text: str) -> str:
    order, _, name = text.partition(":")
    if text not in ("findings", "cost") and not (order in ("lowest", "highest") and name):
        raise ValueError("must be findings, cost, lowest:SCORE or highest:SCORE")
    return text


def _known_kind(text: str) -> str:
    if text not in (ANY_KIND, *FINDING_LABELS):
        raise ValueError(f"must be one of {', '.join((ANY_KIND, *FINDING_LABELS))}")
    return text


class RankingQuery(BaseModel):
    """The order of runs or trials, and the filters on their findings, scores and cost."""

    sort: Annotated[Text, AfterValidator(_known_order)] | None = None
    finding: Annotated[Text, AfterValidator(_known_kind)] | None = None
    score: ScoreCondition = None
    min_cost: Annotated[Decimal, Field(ge=0, le=10**6)] | None = None  # dollars

    @property
    def ranking(self) -> Ranking:
        order, _, name = (self.sort or "newest").partition(":")
        score = ScoreFilter.parse(self.score) if self.score else None
        min_cost = None if self.min_cost is None else money.from_usd(self.min_cost)
        return Ranking(cast(Order, order), name, self.finding, score, min_cost)

    @property
    def is_ranked(self) -> bool:
        return self.ranking != Ranking()


class RunListQuery(RankingQuery):
    """The filters and paging of the list of runs."""

    find: Text | None = None
    status: Status | None = None
    page: Annotated[int, Field(ge=1, le=10**6)] = 1  # pages the jobs
    before: Annotated[int, Field(ge=1, le=2**62)] | None = None  # pages the newest of the other runs
    start: Start = 0  # pages them once they are sorted or filtered

    @model_validator(mode="after")
    def _pages_in_one_way(self) -> Self:
        if self.before if self.is_ranked else self.start:
            raise ValueError("takes `start` if it is sorted or filtered, and otherwise `before`")
        return self


def list_values(context: ServiceContext, filters: RunListQuery) -> dict[str, object]:
    """Return the values for templates/runs/tables.html."""
    backlog, find = refresh(context, own(context.caller)), (filters.find or "").strip()
    if filters.is_ranked:
        runs = listing.ranked(context, filters.ranking, find, filters.start)
    else:
        runs = listing.starting_with(context, find) if find else listing.newest(context, filters.before)
    jobs = _jobs(context, filters, find)
    return {
        "filters": filters,
        "jobs": jobs,
        "job_verdicts": listing.job_verdicts(context, [job["job_id"] for job in jobs["items"]]),
        "listing": runs,
        "limits": listing,
        "backlog": backlog,
        "score_names": listing.score_names(context),
    }


def _jobs(context: ServiceContext, filters: RunListQuery, find: str) -> JsonObject:
    query = JobQuery(status=filters.status, page=filters.page, page_size=_JOBS_PER_PAGE)
    ranking = filters.ranking
    if ranking.score_names:
        with context.database.snapshot() as connection:
            ranking = replace(ranking, superseded=superseded_trials(connection, context.caller, ranking.score_names))
    jobs = JobService(context).listing(query, prefix=find, ranking=ranking if filters.is_ranked else None)
    with context.database.snapshot() as connection:
        return jobs | {"items": [with_report_scores(connection, context.caller, job) for job in jobs["items"]]}


@router.get("/runs")
@takes(RunListQuery)
def list_runs(page: PageDep, context: ContextDep) -> Response:
    return page.render("runs/list.html", 200, **list_values(context, page.validate(RunListQuery, page.query)))


class ScanQuery(BaseModel):
    """The run to scan. Without an id, it is all that the caller may see."""

    id: Text | None = None
    workspace: Text | None = None


@router.get("/runs/scanning")
@takes(ScanQuery)
def keep_scanning(page: PageDep, context: ContextDep) -> Response:
    """Go on with the scan that a page could not wait for. static/runs.js polls this."""
    query = page.validate(ScanQuery, page.query)
    backlog = refresh(context, scope_of(context, query.id, query.workspace) if query.id else own(context.caller))
    return Json(backlog._asdict())
