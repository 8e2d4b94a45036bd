"""The 95% intervals and pass@k of a report. docs/reference/reports.md gives the method and its measured coverage."""

from collections.abc import Sequence
from math import comb, fsum, sqrt

Interval = tuple[float, float]

_Z = 1.959964
_T = (12.7062, 4.3027, 3.1824, 2.7764)  # for 1 to 4 degrees of freedom, where the series is not exact enough


def mean(values: Sequence[float]) -> float:
    return fsum(values) / len(values)


def pass_at_k(trials: int, passes: int, k: int) -> float:
    """Return the chance that at least one of k trials passes, when they are drawn from a task's `trials`."""
    return 1 - comb(trials - passes, k) / comb(trials, k)


def mean_interval(scores: Sequence[float]) -> Interval | None:
    """Return the interval of the mean of tasks' scores."""
    return _t_interval(scores)


def difference_interval(pairs: Sequence[tuple[float, float]]) -> Interval | None:
    """Return the interval of the mean of `new - old`, over tasks' pairs of scores."""
    return _t_interval([new - old for new, old in pairs])


def _t_interval(values: Sequence[float]) -> Interval | None:
    if (count := len(values)) < 2:
        return None
    center = mean(values)
    margin = _t_quantile(count - 1) * sqrt(_squared_deviations(values) / (count - 1) / count)
    return center - margin, center + margin


def _squared_deviations(values: Sequence[float]) -> float:
    center = mean(values)
    return fsum((value - center) ** 2 for value in values)


def _t_quantile(degrees: int) -> float:
    """Return the 97.5th percentile of Student's t, by its Cornish-Fisher series."""
    if degrees <= len(_T):
        return _T[degrees - 1]
    return _Z + 2.372271 / degrees + 2.822499 / degrees**2 + 2.555850 / degrees**3 + 1.589534 / degrees**4
