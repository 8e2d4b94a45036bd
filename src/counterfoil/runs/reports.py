"""Reads a job's stored trials, merged with those of its reruns, as the values that a report is built from."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import fields
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from counterfoil.access.context import ServiceContext, own
from counterfoil.evals.report import build_report
from counterfoil.evals.trial import EvalTrial, TrialSet, merge_reruns
from counterfoil.formats.bundle_jobs import ProvedJob
from counterfoil.records.record import Caller
from counterfoil.records.scores import ScoreSummary, summarize_by
from counterfoil.runs.scores import agent_of, score_fields, to_trial
from counterfoil.runs.service import JobService
from counterfoil.store.database import Connection
from counterfoil.store.jobs import rows
from counterfoil.store.scores import jobs_with_trial_scores, trial_scores
from counterfoil.wire.jsontext import JsonObject

Row = TypeVar("Row", rows.Job, rows.TrialRow)

_BASELINE_CHOICES = 200


class _JobTrials(NamedTuple):
    job: rows.Job
    trials: Sequence[rows.TrialRow]
    usages: Mapping[str, Counter[str]]  # by trial id, as is `scores`
    scores: Mapping[str, dict[str, ScoreSummary]]


def read_job_trials(context: ServiceContext, job_id: str) -> TrialSet:
    """Return the trials of a job and of the reruns that the caller may see. A rerun's id gives the same result."""
    job = JobService(context).find(job_id)
    with context.database.snapshot() as connection:
        return _merge(_read_with_reruns(connection, context.caller, job.id, with_usage=True))


def with_report_scores(connection: Connection, caller: Caller, status: JsonObject) -> JsonObject:
    """Return a job's status with its agents' scores as its report has them, and so with its reruns merged in.

    It gains `has_reruns`, and `score_means`: each agent's mean of what people and models gave its trials, by name.
    """
    jobs = _read_with_reruns(connection, caller, status["job_id"])
    reported = {(each.agent, each.model): each for each in build_report(_merge(jobs)).agents}
    agents = {row.name: reported[agent_of(each.job, row), row.model] for each in jobs for row in each.trials}
    means = defaultdict(list)
    for agent in agents.values():
        for name, estimate in agent.metrics.items():
            if estimate.given_by:
                means[name].append(estimate.mean)
    scores = {name: score_fields(agent) for name, agent in agents.items()}
    if result := status["result"]:
        result = result | {"agents": [each | scores.get(each["name"], {}) for each in result["agents"]]}
    return status | {"result": result, "has_reruns": len(jobs) > 1, "score_means": dict(means)}


def superseded_trials(connection: Connection, caller: Caller, names: Collection[str]) -> frozenset[tuple[str, str]]:
    """Return the job and trial ids of the trials that have one of these scores, but that no report counts."""
    found = set()
    for original in rows.rerun_originals(connection, jobs_with_trial_scores(names, own(caller))):
        for trial in _merge(_read_with_reruns(connection, caller, original)).trials:
            if trial.is_superseded and trial.job and trial.id and not trial.scores.keys().isdisjoint(names):
                found.add((trial.job, trial.id))
    return frozenset(found)


def _read_with_reruns(
    connection: Connection, caller: Caller, job_id: str, *, with_usage: bool = False
) -> list[_JobTrials]:
    return [
        _JobTrials(
            each,
            rows.read_trials(connection, each.id),
            rows.usage_by_trial(connection, each) if with_usage else defaultdict(Counter),
            trial_scores(connection, each.id),
        )
        for each in rows.with_reruns(connection, job_id, **own(caller))
    ]


def proved_trials(jobs: Sequence[ProvedJob]) -> TrialSet:
    """Return what `read_job_trials` returned when a bundle of these jobs was exported."""
    return _merge(
        _JobTrials(
            _restore(rows.Job, job.row),
            [_restore(rows.TrialRow, row) for row in job.trials],
            job.usage,
            summarize_by(job.scores, "trial"),
        )
        for job in jobs
    )


def baseline_choices(context: ServiceContext, job: rows.Job) -> list[rows.Job]:
    """Return the newest jobs of a job's workspace that the caller could compare it with."""
    equal = own(context.caller) | {"workspace_id": job.workspace_id, "kind": "harbor"}
    with context.database.read() as connection:
        same = {each.id for each in rows.with_reruns(connection, job.id)}
        return [each for each in rows.newest_jobs(connection, _BASELINE_CHOICES, 0, **equal)[0] if each.id not in same]


def _restore(row_type: type[Row], values: Mapping[str, Any]) -> Row:
    """Build a row from a bundle's copy, which leaves out what is null or false."""
    blanks: dict[str, Any] = {each.name: False if each.type is bool else None for each in fields(row_type)}
    return row_type(**{name: values.get(name, blank) for name, blank in blanks.items()})


def _merge(jobs: Iterable[_JobTrials]) -> TrialSet:
    trials, warnings, missing, is_finished = [], [], 0, True
    for job, trial_rows, usages, scores in jobs:
        trials.append(
            [replace(to_trial(job, row, usages[row.id]), scores=scores.get(row.id, {})) for row in trial_rows]
        )
        if job.finished_us is None or _was_cut_short(job, trials[-1]):
            warnings.append(f"{job.id} has not run to its end, so its figures are not final.")
            is_finished = False
        if estimated := sum(usage["estimated_requests"] for usage in usages.values()):
            warnings.append(f"The cost of {estimated:,} of the calls of {job.id} is an estimate.")
        if lacking := max(0, (job.planned_trials or 0) - len(trial_rows)):
            warnings.append(
                f"{job.id} has no result for {lacking:,} of the {job.planned_trials:,} trials that it planned."
            )
            missing += lacking
    return TrialSet(merge_reruns(trials), missing, warnings, is_finished=is_finished)


def _was_cut_short(job: rows.Job, trials: list[EvalTrial]) -> bool:
    """Return whether a user's own Harbor or an import stopped early, and has not been resumed to its end."""
    ran = sum(not (trial.failure and trial.failure.fault == "user") for trial in trials)
    lacks_trials = job.origin == "plugin" and ran < (job.planned_trials or len(trials))
    return lacks_trials or (job.origin is not None and job.status != "succeeded")
