"""Lays out stacked bars. Places are percentages, so a chart takes any width and its text keeps its size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

_MOST_LABELS = 5
_WIDEST_BAR = 7.0


@dataclass(frozen=True)
class Column:
    label: str
    amounts: Sequence[float] = ()  # one for each series, from the bottom up
    words: str = ""
    address: str | None = None
    is_incomplete: bool = False


@dataclass(frozen=True)
class Chart:
    title: str
    series: Sequence[str]
    columns: Sequence[Column]
    write: Callable[[float], str]
    finest: float = 1  # the least distance between lines that `write` can tell apart

    @property
    def slot(self) -> float:
        return 100 / len(self.columns)

    @property
    def bar_width(self) -> float:
        return min(0.72 * self.slot, _WIDEST_BAR)

    def lines(self) -> list[float]:
        """Round amounts, from zero to above the tallest bar."""
        tallest = max(sum(column.amounts) for column in self.columns) or 1
        rough = max(tallest / 4, self.finest)
        unit = 10.0 ** math.floor(math.log10(rough))
        distance = next(unit * times for times in (1, 2, 5, 10) if unit * times >= rough)
        return [distance * count for count in range(math.ceil(tallest / distance) + 1)]

    def has_label(self, place: int) -> bool:
        every = math.ceil(len(self.columns) / _MOST_LABELS)
        return place % every == every // 2

    @staticmethod
    def pieces(column: Column, top: float) -> list[tuple[int, float, float]]:
        """The series' number, the upper edge and the height of each piece of a bar."""
        heights = [100 * amount / top for amount in column.amounts]
        stacked = enumerate(zip(heights, accumulate(heights), strict=True), 1)
        return [(series, 100 - reach, height) for series, (height, reach) in stacked if height > 0]
