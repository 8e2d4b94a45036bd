"""Sorts and filters all runs or jobs by their findings, scores and cost."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from sqlalchemy import (
    ColumnElement,
    Connection,
    Double,
    Numeric,
    Select,
    Subquery,
    Text,
    bindparam,
    cast,
    func,
    select,
    union,
    union_all,
)

from counterfoil.records.scores import COMPARISONS, MEAN_DIGITS, ScoreFilter
from counterfoil.store.jobs.rows import Job, id_starts_with, original_id_of
from counterfoil.store.jobs.schema import job_trials, jobs
from counterfoil.store.logs.runs import Owner, RunRef
from counterfoil.store.logs.score_filters import IS_IN_FORCE, MEAN, scored
from counterfoil.store.run_index.findings import matching
from counterfoil.store.run_index.schema import NO_JOB, findings, run_parts
from counterfoil.store.schema import scores

ANY_KIND = "any"
Order = Literal["newest", "findings", "cost", "lowest", "highest"]
_Query = Select[*tuple[Any, ...]]
_part, _finding, _score = run_parts.c, findings.c, scores.c


@dataclass(frozen=True)
class Ranking:
    """Which runs to show, and in which order. Those that lack the figure to sort by come last."""

    order: Order = "newest"
    score_name: str = ""  # for `lowest` and `highest`
    finding: str | None = None  # a kind, or `ANY_KIND`
    score: ScoreFilter | None = None
    min_cost: int | None = None  # picodollars
    superseded: frozenset[tuple[str, str]] = frozenset()  # the job and trial ids whose scores do not count

    @property
    def score_names(self) -> set[str]:
        return {self.score_name, self.score.name if self.score else ""} - {""}

    @property
    def kind(self) -> str | None:
        return None if self.finding == ANY_KIND else self.finding


class RankedRun(NamedTuple):
    """A run with the cost of all of its calls, in picodollars."""

    run: RunRef
    cost: int
    unpriced: int


def ranked_runs(
    connection: Connection, owner: Owner, ranking: Ranking, prefix: str, start: int, limit: int
) -> tuple[list[RankedRun], int]:
    """Return a page of the runs whose ids have a prefix, and the number that match. Jobs are left out."""
    runs = _totals(owner, is_job=False).having(func.sum(_part.by_correlation + _part.by_session) > 0)
    if prefix:
        runs = runs.where(_part.run_id >= prefix, func.substr(_part.run_id, 1, len(prefix)) == prefix)
    run = runs.subquery().c
    query = _ranked(select(*run), run.run_id, run.workspace_id, run.cost, owner, ranking, is_job=False)
    rows, total = _page(connection, query.order_by(run.last_us.desc(), run.run_id, run.workspace_id), start, limit)
    return [
        RankedRun(
            RunRef(row.run_id, row.workspace_id, "correlation_id" if row.by_correlation else "session_id"),
            round(row.cost),
            int(row.unpriced),
        )
        for row in rows
    ], total


def ranked_jobs(
    connection: Connection, owner: Owner, ranking: Ranking, equal: Owner, prefix: str, start: int, limit: int
) -> tuple[list[Job], int]:
    """Return a page of the jobs that have these column values, and the number that match."""
    job, totals = jobs.c, _totals(owner, is_job=True).subquery()
    query = select(job.id).outerjoin(totals, _same_run(totals, job.id, job.workspace_id))
    query = _ranked(query, job.id, job.workspace_id, totals.c.cost, owner, ranking, is_job=True)
    query = query.where(*matching(jobs, {**equal, **owner}), *id_starts_with(prefix))
    query = query.order_by(job.created_us.desc(), job.id)
    rows, total = _page(connection, query, start, limit)
    return [Job(**connection.execute(select(jobs).filter_by(id=row.id)).mappings().one()) for row in rows], total


def _totals(owner: Owner, *, is_job: bool) -> _Query:
    sums = (func.sum(_part[name]).label(name) for name in ("cost", "unpriced", "by_correlation"))
    query = select(_part.run_id, _part.workspace_id, *sums, func.max(_part.last_us).label("last_us"))
    of_kind = _part.trial != NO_JOB if is_job else _part.trial == NO_JOB
    return query.where(of_kind, *matching(run_parts, owner)).group_by(_part.run_id, _part.workspace_id)


def _ranked(
    query: _Query,
    run_id: ColumnElement[str],
    workspace_id: ColumnElement[int],
    cost: ColumnElement[float],
    owner: Owner,
    ranking: Ranking,
    *,
    is_job: bool,
) -> _Query:
    """Add a ranking's conditions and order to a query for runs."""
    if ranking.min_cost is not None:
        query = query.where(cost >= float(ranking.min_cost))
    if ranking.score:
        matches = _matches(ranking.score, ranking, owner, is_job=is_job)
        query = query.join(matches, _same_run(matches, run_id, workspace_id))
    if ranking.finding or ranking.order == "findings":
        found = _findings(owner, ranking.kind, is_job=is_job)
        query = query.join(found, _same_run(found, run_id, workspace_id), isouter=not ranking.finding)
        if ranking.order == "findings":
            return query.order_by(found.c.cost.desc().nulls_last(), found.c.number.desc())
    if ranking.score_name:
        each = _means(ranking.score_name, ranking, owner, is_job=is_job).c
        extreme = (func.min if ranking.order == "lowest" else func.max)(each.mean).label("mean")
        means = select(each.run_id, each.workspace_id, extreme).group_by(each.run_id, each.workspace_id).subquery()
        order = means.c.mean.asc() if ranking.order == "lowest" else means.c.mean.desc()
        return query.outerjoin(means, _same_run(means, run_id, workspace_id)).order_by(order.nulls_last())
    return query.order_by(cost.desc().nulls_last()) if ranking.order == "cost" else query


def _matches(wanted: ScoreFilter, ranking: Ranking, owner: Owner, *, is_job: bool) -> Subquery:
    """Select the runs or jobs that have the label or the name, or one of whose means compares as is wanted."""
    found = []
    if wanted.label or not wanted.comparison:
        by_name = scored(wanted._replace(number=None), _score.run_id, _score.workspace_id)
        found.append(by_name.where(*_counted_scores(ranking, owner)))
    if wanted.number is not None:
        each = _means(wanted.name, ranking, owner, is_job=is_job).c
        compares = COMPARISONS[wanted.comparison](each.mean, wanted.number)
        found.append(select(each.run_id, each.workspace_id).where(compares).distinct())
    return union(*found).subquery()


def _means(name: str, ranking: Ranking, owner: Owner, *, is_job: bool) -> Subquery:
    """Select each run's mean of a score. A job whose trials have the score has a mean for each agent instead."""
    named = _score.name == name, _score.value.is_not(None), IS_IN_FORCE
    means = select(_score.run_id, _score.workspace_id, MEAN.label("mean")).where(*named)
    means = means.where(*_counted_scores(ranking, owner)).group_by(_score.run_id, _score.workspace_id)
    if not is_job:
        return means.subquery()
    by_agent = _agent_means(means.add_columns(_score.trial).group_by(_score.trial).subquery()).cte()
    return union_all(select(by_agent), means.where(_score.run_id.not_in(select(by_agent.c.run_id)))).subquery()


def _counted_scores(ranking: Ranking, owner: Owner) -> Iterator[ColumnElement[bool]]:
    """Match the owner's scores, except those of single calls and of superseded trials."""
    yield _score.request_id == ""
    yield from matching(scores, owner)
    if trials := sorted(map("/".join, ranking.superseded)):
        # Written into the statement, since there may be more than it can have parameters.
        superseded = bindparam(None, trials, Text, expanding=True, literal_execute=True)
        yield (_score.run_id + "/" + _score.trial).not_in(superseded)


def _agent_means(of_trials: Subquery) -> _Query:
    """Select, for each agent of a job and its reruns, the mean over tasks of each task's mean, as a report does."""
    trial, given = job_trials.c, of_trials.c
    is_it = (trial.job_id == given.run_id) & ("trial-" + cast(trial.number, Text) == given.trial)
    columns = original_id_of(trial.job_id).label("original"), trial.name, trial.task, given.mean
    each = select(*columns).join_from(of_trials, job_trials, is_it).subquery().c
    by_task = select(each.original, each.name, func.avg(each.mean).label("mean"))
    task = by_task.group_by(each.original, each.name, each.task).subquery()
    named = select(jobs.c.id, jobs.c.workspace_id, original_id_of(jobs.c.id).label("original")).subquery()
    mean = func.round(cast(func.avg(task.c.mean), Numeric), MEAN_DIGITS).label("mean")
    query = select(named.c.id.label("run_id"), named.c.workspace_id, mean)
    query = query.join_from(named, task, task.c.original == named.c.original)
    return query.group_by(named.c.id, named.c.workspace_id, task.c.name)


def _findings(owner: Owner, kind: str | None, *, is_job: bool) -> Subquery:
    cost = func.coalesce(func.sum(cast(_finding.cost, Double)), 0)
    query = select(_finding.run_id, _finding.workspace_id, cost.label("cost"), func.count().label("number"))
    query = query.where(_finding.trial != NO_JOB if is_job else _finding.trial == NO_JOB, *matching(findings, owner))
    return query.where(*[_finding.kind == kind] if kind else []).group_by("run_id", "workspace_id").subquery()


def _same_run(table: Subquery, run_id: ColumnElement[str], workspace_id: ColumnElement[int]) -> ColumnElement[bool]:
    return (table.c.run_id == run_id) & (table.c.workspace_id == workspace_id)


def _page(connection: Connection, query: _Query, start: int, limit: int) -> tuple[Sequence[Any], int]:
    total = connection.scalar(select(func.count()).select_from(query.order_by(None).subquery())) or 0
    return connection.execute(query.offset(start).limit(limit)).all(), total
