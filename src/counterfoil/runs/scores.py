"""Decides which of a job's trials have a score, whose fault a failure is, and which trials a rerun repeats."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from counterfoil.evals.trial import STOPPED_BY_CAP, Fault, classify
from counterfoil.store.jobs.rows import TrialRow

HOST_TOOLS = "host-tools"  # the `sandbox` of a trial that had the worker's programs in place of its task's image


def fault(trial: TrialRow) -> Fault | None:
    """Return whose fault it is that a trial did not succeed. None if it succeeded or has not ended."""
    if trial.status == "cancelled":
        return "user"
    if trial.status != "failed":
        return None
    has_reward = trial.reward is not None or bool(trial.rewards)
    return trial.fault or classify(trial.error_type or "", has_reward=has_reward).fault


def counts_as_zero(trial: TrialRow) -> bool:
    """Return whether a trial of our queue left no reward through its agent's fault. An agent gains nothing by crashing.

    An external trial has a stored `fault`, and is left out in that case, as Harbor leaves it out.
    """
    return not trial.fault and fault(trial) == "agent" and trial.reward is None and not trial.rewards


def score(trial: TrialRow) -> float | None:
    """Return what a trial counts as in a mean, or None if it is left out."""
    if counts_as_zero(trial):
        return 0
    return trial.reward if fault(trial) in (None, "agent") else None


def mean_reward(trials: Sequence[TrialRow]) -> float | None:
    """Return the mean over tasks of each task's mean score, or None if no trial has one."""
    by_task = defaultdict(list)
    for trial in trials:
        if (value := score(trial)) is not None:
            by_task[trial.task].append(value)
    return fmean(map(fmean, by_task.values())) if by_task else None


def needs_rerun(trial: TrialRow, *, errors_only: bool, has_new_cap: bool) -> bool:
    """Return whether a rerun repeats a trial. With `errors_only`, a result that the agent earned stands."""
    if not errors_only:
        return trial.status != "succeeded" or (trial.reward is not None and trial.reward <= 0)
    return fault(trial) in ("infrastructure", "user") or (has_new_cap and trial.error_type == STOPPED_BY_CAP)
