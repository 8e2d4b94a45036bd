"""The 95% intervals and pass@k of a report. docs/reference/reports.md gives the method and its measured coverage."""

from collections.abc import Callable, Sequence
from math import comb, fsum, sqrt

Interval = tuple[float, float]

_Z = 1.959964
_T = (12.7062, 4.3027, 3.1824, 2.7764)  # for 1 to 4 degrees of freedom, where the series is not exact enough
_FEW_TASKS = 30  # below this, an interval has a continuity correction


def mean(values: Sequence[float]) -> float:
    return fsum(values) / len(values)


def pass_at_k(trials: int, passes: int, k: int) -> float:
    """Return the chance that at least one of k trials passes, when they are drawn from a task's `trials`."""
    return 1 - comb(trials - passes, k) / comb(trials, k)


def mean_interval(scores: Sequence[float]) -> Interval | None:
    """Return the interval of the mean of tasks' scores: Wilson's, narrowed for scores that lie between 0 and 1.

    Scores on another scale get Student's interval, which is None for one task.
    """
    if not _are_fractions(scores):
        return _t_interval(scores)
    count, center = len(scores), mean(scores)
    most_spread = count * center * (1 - center)  # which scores of only 0 and 1 would have
    prior = _prior(most_spread)
    dispersion = min(1, (_squared_deviations(scores) + prior) / (most_spread + prior))
    # The further the scores are from 0 and 1, the more their variance is an estimate, as in Student's interval.
    student = _t_quantile(count - 1) * sqrt(count / (count - 1)) if count > 1 else _Z
    critical = dispersion * _Z + (1 - dispersion) * student
    weight, shift = critical**2 * dispersion / count, dispersion * _correction(count) / count
    return _wilson_lower_bound(center - shift, weight), 1 - _wilson_lower_bound(1 - center - shift, weight)


def difference_interval(pairs: Sequence[tuple[float, float]]) -> Interval | None:
    """Return the interval of the mean of `new - old`, over tasks' pairs of scores.

    It is Tango's where changes are rare or whole, and Student's where they are neither or the scale is not 0 to 1.
    """
    changes = [new - old for new, old in pairs]
    if not _are_fractions([score for pair in pairs for score in pair]):
        return _t_interval(changes)
    count, sizes = len(changes), [abs(change) for change in changes if change]
    prior = _prior(len(sizes)) + _correction(count)  # few tasks may not have shown how large a change can be
    step = (fsum(size**2 for size in sizes) + prior) / (fsum(sizes) + prior)  # the size of a typical change
    if 2 * len(sizes) > count and min(sizes) < 1:
        return _clamped(_t_interval(changes, extra_spread=_correction(count) * step**2))
    wins, losses = (fsum(max(0, sign * change) for change in changes) / step for sign in (1, -1))
    low, high = _tango_interval(wins, losses, count)
    return low * step, high * step


def _wilson_lower_bound(rate: float, weight: float) -> float:
    if rate <= 0:
        return 0.0
    return max(0.0, rate + weight / 2 - sqrt(weight * rate * (1 - rate) + weight**2 / 4)) / (1 + weight)


def _tango_interval(wins: float, losses: float, count: int) -> Interval:
    def is_plausible(true: float) -> bool:
        # The likeliest chance of a loss, if the difference were `true`, is the root of a quadratic.
        linear = (2 * count - wins + losses) * true - wins - losses
        loss = (sqrt(max(0, linear**2 + 8 * count * losses * true * (1 - true))) - linear) / (4 * count)
        distance = abs(wins - losses - count * true) - _correction(count)
        return distance <= _Z * sqrt(max(0, count * (2 * loss + true * (1 - true))))

    center = (wins - losses) / count
    return _bound(is_plausible, center, -1), _bound(is_plausible, center, 1)


def _t_interval(values: Sequence[float], extra_spread: float = 0) -> Interval | None:
    if (count := len(values)) < 2:
        return None
    center = mean(values)
    margin = _t_quantile(count - 1) * sqrt((_squared_deviations(values) + extra_spread) / (count - 1) / count)
    return center - margin, center + margin


def _clamped(interval: Interval | None) -> Interval:
    return (max(-1, interval[0]), min(1, interval[1])) if interval else (-1, 1)


def _bound(is_plausible: Callable[[float], bool], inside: float, outside: float) -> float:
    """Find by bisection where the plausible values end."""
    for _ in range(20):
        middle = (inside + outside) / 2
        inside, outside = (middle, outside) if is_plausible(middle) else (inside, middle)
    return float(outside)


def _prior(evidence: float) -> float:
    """Return the weight of assuming the widest spread. It matters only where nearly all tasks have the same result."""
    return 0.3 / (1 + evidence) ** 2


def _correction(count: int) -> float:
    return 0.5 if count < _FEW_TASKS else 0


def _are_fractions(scores: Sequence[float]) -> bool:
    return min(scores) >= 0 and max(scores) <= 1


def _squared_deviations(values: Sequence[float]) -> float:
    center = mean(values)
    return fsum((value - center) ** 2 for value in values)


def _t_quantile(degrees: int) -> float:
    """Return the 97.5th percentile of Student's t, by its Cornish-Fisher series."""
    if degrees <= len(_T):
        return _T[degrees - 1]
    return _Z + 2.372271 / degrees + 2.822499 / degrees**2 + 2.555850 / degrees**3 + 1.589534 / degrees**4
