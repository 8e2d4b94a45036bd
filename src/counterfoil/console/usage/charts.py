"""What each chart shows of an hour or a day."""

from collections.abc import Callable, Sequence

from counterfoil import money
from counterfoil.clock import to_datetime
from counterfoil.console.usage.bars import Chart, Column
from counterfoil.console.usage.selection import Selection
from counterfoil.console.usage.tables import marked
from counterfoil.console.wording import compact, counted, duration, usd
from counterfoil.services.usage_overview import Overview
from counterfoil.wire.jsontext import JsonObject

Reading = tuple[Sequence[float], str]  # a bar's amounts, and the same in words

_NAMED_MODELS = 4


def of(found: Overview, selection: Selection) -> list[Chart]:
    costly = [model for model, totals in found.by["model"].items() if totals.weight[0]]
    named = [model for model in costly if model][:_NAMED_MODELS]
    figures: dict[int, JsonObject] = {
        start: marked(totals.in_full())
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
