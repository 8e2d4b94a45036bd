"""Durations as text: entries of `milliseconds:count`, with spaces between. Joining two such texts adds them up.

A lone number counts once. Stored totals round each duration to a step, which moves it by at most 5%.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence

_STEP = math.log(1.09)
_SHORTEST_MS = 0.1


def in_steps(durations: Iterable[float | None]) -> Counter[float]:
    """How many there are of each, once they are rounded."""
    steps = Counter([round(math.log(max(ms, _SHORTEST_MS)) / _STEP) for ms in durations if ms])
    return Counter({float(f"{math.exp(step * _STEP):.3g}"): count for step, count in steps.items()})


def with_steps(histogram: str, added: Iterable[Counter[float]]) -> str:
    counts = _counts(histogram)
    for steps in added:
        counts.update(steps)
    return " ".join(f"{ms:g}:{count}" for ms, count in sorted(counts.items()))


def percentiles(histograms: Iterable[str], ranks: Sequence[int]) -> list[float | None]:
    """By the nearest rank, for ranks in rising order."""
    counts = _counts(" ".join(histograms))
    total, seen = counts.total(), 0
    found: list[float | None] = []
    for ms, count in sorted(counts.items()):
        seen += count
        found += [ms for rank in ranks[len(found) :] if seen * 100 >= rank * total]
    return found or [None] * len(ranks)


def _counts(histogram: str) -> Counter[float]:
    counts: Counter[float] = Counter()
    for entry, repeats in Counter(histogram.split()).items():
        ms, _, count = entry.partition(":")
        counts[float(ms)] += int(count or 1) * repeats
    return counts
