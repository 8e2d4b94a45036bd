"""Compares agents with a baseline, task by task."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from math import isclose

from msgspec import Struct
from msgspec.structs import asdict

from counterfoil.evals.statistics import Interval, difference_interval, mean

AgentKey = tuple[str, str | None]  # an agent and its model
Scores = Mapping[str, float | None]  # each task's mean reward, or None if no trial of it was scored


class TaskPair(Struct, frozen=True):
    """A task's mean reward now and in the baseline. `reward` is None if the task was tried and has no score."""

    task: str
    reward: float | None
    baseline_reward: float


class Difference(Struct, frozen=True, kw_only=True):
    """The mean change in reward over the tasks that both sides scored. Above 0 is better than the baseline."""

    difference: float | None
    ci95: Interval | None
    regressed: list[str]  # the largest change first
    improved: list[str]
    tasks: int


class Comparison(Difference, frozen=True, kw_only=True):
    """One agent against the baseline's agent that corresponds to it. `baseline_agent` is None if none does."""

    agent: str
    model: str | None
    baseline_agent: str | None
    baseline_model: str | None
    pairs: list[TaskPair]
    not_run: dict[str, float]  # the baseline's reward at the tasks that only it tried, the highest first
    tasks_without_baseline: int  # scored now, but not in the baseline


class Baseline(Difference, frozen=True, kw_only=True):
    """The difference from the baseline over all agents, and that of each."""

    comparisons: list[Comparison]


def describe(key: AgentKey) -> str:
    agent, model = key
    return f"{agent} ({model})" if model else agent


def compare(agents: Mapping[AgentKey, Scores], baseline: Mapping[AgentKey, Scores]) -> Baseline:
    """Compare each agent with its counterpart. Overall, a task counts once, with its mean over the agents."""
    comparisons = [_compare(key, scores, baseline) for key, scores in agents.items()]
    by_task = defaultdict(list)
    for comparison in comparisons:
        for task, pair in scored_pairs(comparison.pairs).items():
            by_task[task].append(pair)
    pooled = {task: (mean([new for new, _ in each]), mean([old for _, old in each])) for task, each in by_task.items()}
    return Baseline(**asdict(difference(pooled)), comparisons=comparisons)


def unpaired_warning(comparison: Comparison) -> str | None:
    """Say what a comparison leaves out, or return None if it leaves out nothing."""
    name = describe((comparison.agent, comparison.model))
    if comparison.baseline_agent is None:
        return f"{name}: the baseline has no agent that clearly corresponds to it."
    tasks = len(comparison.pairs) + len(comparison.not_run) + comparison.tasks_without_baseline
    if unpaired := tasks - comparison.tasks:
        return f"{name}: the comparison leaves out {unpaired:,} of {tasks:,} tasks, which only one side has scored."
    return None


def scored_pairs(pairs: Sequence[TaskPair]) -> dict[str, tuple[float, float]]:
    return {pair.task: (pair.reward, pair.baseline_reward) for pair in pairs if pair.reward is not None}


def difference(pairs: Mapping[str, tuple[float, float]]) -> Difference:
    """Summarize each task's new and old score."""
    changes = {task: 0.0 if isclose(new, old) else new - old for task, (new, old) in pairs.items()}
    changed = sorted(changes, key=lambda task: (-abs(changes[task]), task))
    return Difference(
        difference=mean(list(changes.values())) if pairs else None,
        ci95=difference_interval(list(pairs.values())) if pairs else None,
        regressed=[task for task in changed if changes[task] < 0],
        improved=[task for task in changed if changes[task] > 0],
        tasks=len(pairs),
    )


def _compare(key: AgentKey, scores: Scores, baseline: Mapping[AgentKey, Scores]) -> Comparison:
    other = _counterpart(key, list(baseline))
    old = {task: score for task, score in (baseline[other] if other else {}).items() if score is not None}
    pairs = [TaskPair(task, scores[task], old[task]) for task in sorted(scores.keys() & old.keys())]
    return Comparison(
        **asdict(difference(scored_pairs(pairs))),
        agent=key[0],
        model=key[1],
        baseline_agent=other[0] if other else None,
        baseline_model=other[1] if other else None,
        pairs=pairs,
        not_run={task: old[task] for task in sorted(old.keys() - scores.keys(), key=lambda task: (-old[task], task))},
        tasks_without_baseline=sum(score is not None and task not in old for task, score in scores.items()),
    )


def _counterpart(key: AgentKey, candidates: Sequence[AgentKey]) -> AgentKey | None:
    """Return the same agent and model, or else the only candidate, the only one of that agent, or of that model."""
    if key in candidates:
        return key
    same_agent = [each for each in candidates if each[0] == key[0]]
    same_model = [each for each in candidates if key[1] and each[1] == key[1]]
    return next((matches[0] for matches in (candidates, same_agent, same_model) if len(matches) == 1), None)
