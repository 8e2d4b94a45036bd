"""Reads a job's stored trials, merged with those of its reruns, as the values that a report is built from."""

from collections import Counter

from counterfoil.access.context import ServiceContext, own
from counterfoil.evals.trial import NOT_METERED, EvalTrial, Failure, TrialSet, merge_reruns
from counterfoil.runs.scores import HOST_TOOLS, fault
from counterfoil.runs.service import JobService
from counterfoil.runs.status import CANCELLED
from counterfoil.store.jobs import rows


def read_job_trials(context: ServiceContext, job_id: str) -> TrialSet:
    """Return the trials of a job and of the reruns that the caller may see. A rerun's id gives the same result."""
    job = JobService(context).find(job_id)
    trials, warnings, estimated, is_finished = [], [], 0, True
    with context.database.snapshot() as connection:
        jobs = rows.with_reruns(connection, job.id, **own(context.caller))
        for each in jobs:
            usages = rows.usage_by_trial(connection, each)
            trials.append([to_trial(each, row, usages[row.id]) for row in rows.read_trials(connection, each.id)])
            estimated += sum(usage["estimated_requests"] for usage in usages.values())
            if each.finished_us is None or _was_cut_short(each, trials[-1]):
                is_finished = False
                warnings.append(f"{each.id} has not run to its end, so its figures are not final.")
    if estimated:
        warnings.append(f"The cost of {estimated:,} of the calls of {job.id} is an estimate.")
    if missing := max(0, (job.planned_trials or 0) - len(trials[0])):
        warnings.append(f"{job.id} has no result for {missing:,} of the {job.planned_trials:,} trials that it planned.")
    return TrialSet(merge_reruns(trials), missing, warnings, is_finished=is_finished)


def _was_cut_short(job: rows.Job, trials: list[EvalTrial]) -> bool:
    """Return whether a user's own Harbor or an import stopped early, and has not been resumed to its end."""
    ran = sum(not (trial.failure and trial.failure.fault == "user") for trial in trials)
    lacks_trials = job.origin == "plugin" and ran < (job.planned_trials or len(trials))
    return lacks_trials or (job.origin is not None and job.status != "succeeded")


def to_trial(job: rows.Job, row: rows.TrialRow, usage: Counter[str]) -> EvalTrial:
    """Convert a stored trial. `usage` sums its metered calls."""
    whose = fault(row)
    rewards = row.rewards or ({"reward": row.reward} if row.reward else {})
    has_reward = bool(rewards) or row.reward is not None
    has_tests = job.kind == "harbor"
    unpriced = usage["unpriced_requests"]
    # No calls means no cost, unless the agent ran without the gateway.
    is_metered = job.origin != "import" and row.claimed_cost is None and row.error_type != NOT_METERED
    metered_cost = None if 0 < unpriced == usage["requests"] else usage["cost"]
    return EvalTrial(
        task=row.task,
        agent=row.harbor_agent if job.origin else row.name,
        model=row.model,
        attempt=row.attempt,
        rewards=rewards,
        is_scored=has_tests and (whose == "agent" or (row.status == "succeeded" and has_reward)),
        failure=Failure(row.error_type or CANCELLED, whose) if whose else None,
        cost=metered_cost if is_metered else row.claimed_cost,
        cost_source="metered" if is_metered else "claimed",
        is_cost_partial=0 < unpriced < usage["requests"],
        duration_ms=(row.finished_us - row.started_us) // 1000 if row.started_us and row.finished_us else None,
        used_host_tools=row.sandbox == HOST_TOOLS,
        id=row.id,
        job=job.id,
        dataset=row.dataset,
        task_checksum=row.task_checksum,
    )
