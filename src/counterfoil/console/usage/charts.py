"""Lays out stacked bars. Places are percentages, so a chart takes any width and its text keeps its size.

What each chart shows of an hour or a day.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate

from counterfoil.billing.usage import Overview
from counterfoil.console.formatting import compact, counted, duration, usd
from counterfoil.console.usage.selection import Selection
from counterfoil.console.usage.tables import marked
from counterfoil.core import money
from counterfoil.core.clock import to_datetime
from counterfoil.wire.jsontext import JsonObject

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


Reading = tuple[Sequence[float], str]  # a bar's amounts, and the same in words

_NAMED_MODELS = 4


def of(found: Overview, selection: Selection) -> list[Chart]:
    costly = [model for model, totals in found.by["model"].items() if totals.weight[0]]
    named = [model for model in costly if model][:_NAMED_MODELS]
    figures: dict[int, JsonObject] = {
        start: marked(totals.detailed())
        | {"by_model": {model: each.weight[0] for model, each in found.by_time_and_model[start].items()}}
        for start, totals in found.by_time.items()
    }

    def columns(read: Callable[[JsonObject], Reading], *, needs_prices: bool = False) -> list[Column]:
        def column(start: int) -> Column:
            moment, is_hourly = to_datetime(start), selection.step == "hour"
            day = f"{moment:%b} {moment.day}"
            label = f"{moment:%H:%M}" if is_hourly else day
            if (used := figures.get(start)) is None:
                return Column(label)
            amounts, words = read(used)
            when, lacks_prices = f"{day} {label}" if is_hourly else day, needs_prices and used["unpriced_requests"] > 0
            return Column(label, amounts, f"{when}: {words}", selection.rows_from(start), lacks_prices)

        return [column(start) for start in selection.starts]

    models = [*named, "Other"] if len(costly) > len(named) else named
    return [
        Chart("Cost", models, columns(lambda used: _cost(used, named), needs_prices=True), usd, finest=1e-9),
        Chart("Tokens", ("Input", "Input from cache", "Output"), columns(_tokens), compact),
        Chart("Latency", ("p50", "p95"), columns(lambda used: _spread(used, "response_time")), duration),
        Chart("Time to first token", ("p50", "p95"), columns(lambda used: _spread(used, "ttft")), duration),
    ]


def _cost(used: JsonObject, named: Sequence[str]) -> Reading:
    amounts = [used["by_model"].get(model, 0) for model in named]
    amounts.append(sum(used["by_model"].values()) - sum(amounts))
    words = f"{'~' * used['is_estimated']}{usd(used['cost'])}, {counted(used['requests'], 'call')}"
    if unpriced := used["unpriced_requests"]:
        words += f", {unpriced:,} of unknown cost"
    return [amount / money.PICO_PER_USD for amount in amounts], words


def _tokens(used: JsonObject) -> Reading:
    read, cached, written = used["input_tokens"], used["cache_read_tokens"], used["output_tokens"]
    words = f"{compact(read)} in, {compact(cached)} of them cached, {compact(written)} out"
    return (max(read - cached, 0), cached, written), words


def _spread(used: JsonObject, measure: str) -> Reading:
    p50, p95, p99 = (used[f"p{rank}_{measure}_ms"] for rank in (50, 95, 99))
    if p50 is None:
        return (), "not measured"
    return (p50, p95 - p50), f"p50 {duration(p50)}, p95 {duration(p95)}, p99 {duration(p99)}"
