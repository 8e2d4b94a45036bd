"""Lays out the plot of reward against cost, which templates/reports/plot.html draws. Positions are percentages."""

from collections.abc import Sequence
from typing import NamedTuple

from counterfoil.console.formatting import round_steps
from counterfoil.evals.report import AgentReport

_MARGIN = 1.05  # keeps the most expensive agent off the edge


class Point(NamedTuple):
    """One agent in the plot. Its label tells it from the others, so that no colour is needed."""

    label: str
    agent: AgentReport
    is_baseline: bool

    @property
    def is_drawn(self) -> bool:
        return self.agent.mean_reward is not None and self.agent.cost_per_trial_usd is not None


class Plot(NamedTuple):
    """The agents of a job and of its baseline, and the values of the grid lines."""

    points: list[Point]
    costs: list[float]
    rewards: list[float]

    def x(self, cost: float) -> float:
        return 100 * cost / self.costs[-1]

    def y(self, reward: float) -> float:
        return 100 * (self.rewards[-1] - reward) / (self.rewards[-1] - self.rewards[0])


def build_plot(agents: Sequence[AgentReport], baseline: Sequence[AgentReport]) -> Plot:
    """Return a plot whose axes cover every interval, and at least the rewards from 0 to 1."""
    points = [Point(str(number), agent, is_baseline=False) for number, agent in enumerate(agents, 1)]
    points += (Point(f"B{number}", agent, is_baseline=True) for number, agent in enumerate(baseline, 1))
    drawn = [point.agent for point in points if point.is_drawn]
    highest_cost = max((agent.cost_per_trial_usd or 0 for agent in drawn), default=0)
    rewards = [0, 1, *(value for agent in drawn for value in (agent.mean_reward or 0, *(agent.ci95 or ())))]
    return Plot(points, round_steps(0, highest_cost * _MARGIN or 1), round_steps(min(rewards), max(rewards), count=5))
