"""Lays out one page of a report's task-by-agent matrix, which templates/reports/matrix.html draws."""

from collections import Counter
from typing import NamedTuple

from counterfoil.console.formatting import link
from counterfoil.console.runs import TRIALS_PER_PAGE
from counterfoil.core import money
from counterfoil.evals.comparison import AgentKey
from counterfoil.evals.report import Report, TaskReport, TrialSummary
from counterfoil.evals.trial import STOPPED_BY_CAP, EvalTrial, TrialSet

_CellKey = tuple[str, str, str | None]  # a task, an agent and its model

_TASKS_PER_PAGE = 50
_TRIALS_PER_CELL = 20


class TrialLink(NamedTuple):
    """One trial in a cell, with the URL of its timeline."""

    trial: EvalTrial
    reward: float | None
    url: str

    @property
    def cost_usd(self) -> float | None:
        return money.to_usd(self.trial.cost)

    @property
    def is_stopped_by_cap(self) -> bool:
        return _is_stopped_by_cap(self.trial)


class Cell(NamedTuple):
    """How one agent did at one task."""

    figures: TaskReport
    links: list[TrialLink]
    baseline_reward: float | None
    change: str | None  # better or worse


class Matrix(NamedTuple):
    """One page of tasks. A row has a cell for each agent, or None where the agent did not try the task."""

    rows: dict[str, list[Cell | None]]
    tasks: int  # on all pages
    page_size: int = _TASKS_PER_PAGE


def build_matrix(report: Report, trials: TrialSet, find: str, start: int) -> Matrix:
    """Return the page that begins at `start`, of the tasks whose names contain `find`."""
    tasks = list(dict.fromkeys(cell.task for cell in report.tasks if find.casefold() in cell.task.casefold()))
    columns = {(agent.agent, agent.model): index for index, agent in enumerate(report.agents)}
    rows: dict[str, list[Cell | None]] = {task: [None] * len(columns) for task in tasks[start:][:_TASKS_PER_PAGE]}
    by_id = {(trial.job, trial.id): trial for trial in trials.trials}
    baseline_rewards: dict[_CellKey, float] = {}
    changes: dict[_CellKey, str] = {}
    for each in report.baseline.comparisons if report.baseline else ():
        baseline_rewards |= {(pair.task, each.agent, each.model): pair.baseline_reward for pair in each.pairs}
        for change, changed in (("worse", each.regressed), ("better", each.improved)):
            changes |= {(task, each.agent, each.model): change for task in changed}
    for cell in report.tasks:
        if cell.task in rows:
            key = cell.task, cell.agent, cell.model
            links = [TrialLink(by_id[t.job, t.id], t.reward, _url(t)) for t in cell.trials[:_TRIALS_PER_CELL]]
            rows[cell.task][columns[key[1:]]] = Cell(cell, links, baseline_rewards.get(key), changes.get(key))
    return Matrix(rows, len(tasks))


def count_cap_stops(trials: TrialSet) -> Counter[AgentKey]:
    counted = (trial for trial in trials.trials if not trial.is_superseded)
    return Counter((trial.agent, trial.model) for trial in counted if _is_stopped_by_cap(trial))


def _is_stopped_by_cap(trial: EvalTrial) -> bool:
    return trial.failure is not None and trial.failure.cause == STOPPED_BY_CAP


def _url(trial: TrialSummary) -> str:
    """Return the URL of a trial's timeline, at the page of its job's trials that lists it."""
    index = int(trial.id.removeprefix("trial-")) - 1
    return link("/runs/view", id=trial.job, agent=trial.id, trials_start=index - index % TRIALS_PER_PAGE or None)
