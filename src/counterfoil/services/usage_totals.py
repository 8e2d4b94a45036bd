"""The usage of a group of calls, as users see it."""

from collections import Counter
from dataclasses import dataclass, field
from typing import get_args

from counterfoil import money
from counterfoil.pricing.cost import CostSource
from counterfoil.store.histogram import percentiles
from counterfoil.store.usage_report import Part
from counterfoil.wire.jsontext import JsonObject

_RANKS = (50, 95, 99)
_PRICED_SOURCES = tuple(source for source in get_args(CostSource) if source != "unknown")
_IN_THE_SUMMARY = {
    **{name: f"total_{name}" for name in ("cost", "requests", "input_tokens", "output_tokens", "reasoning_tokens")},
    **{name: f"total_{name}" for name in ("cache_creation_tokens", "cache_read_tokens", "cached_prompt_tokens")},
}


@dataclass(slots=True)
class Totals:
    parts: list[Part] = field(default_factory=list)

    @property
    def weight(self) -> tuple[int, int]:
        return self._sum("cost"), self._sum("calls")

    def summary(self) -> JsonObject:
        return {_IN_THE_SUMMARY.get(name, name): value for name, value in self.in_full().items()}

    def in_brief(self) -> JsonObject:
        cost: Counter[str] = Counter()
        calls: Counter[str] = Counter()
        for part in self.parts:
            cost[part.cost_source] += part.sums["cost"]
            calls[part.cost_source] += part.sums["calls"]
        return {
            "requests": calls.total(),
            "cost": None if calls["unknown"] and not cost.total() else money.to_usd(cost.total()),
            "unpriced_requests": calls["unknown"],
            "cost_by_source": {source: money.to_usd(cost[source]) for source in _PRICED_SOURCES},
            "notional_cost_usd": money.to_usd(self._sum("notional_cost")),
            "input_tokens": self._sum("prompt_tokens"),
            "output_tokens": self._sum("completion_tokens"),
            "reasoning_tokens": self._sum("reasoning_tokens"),
            "cache_creation_tokens": self._sum("cache_creation_input_tokens"),
            **dict.fromkeys(("cache_read_tokens", "cached_prompt_tokens"), self._sum("cache_read_input_tokens")),
            "cache_savings_usd": money.to_usd(self._sum("cache_savings")),
        }

    def in_full(self) -> JsonObject:
        successes, calls = sum(part.successes for part in self.parts), self._sum("calls")
        durations = {
            "response_time": percentiles((part.response_times for part in self.parts), _RANKS),
            "ttft": percentiles((part.ttfts for part in self.parts), _RANKS),
        }
        return {
            **self.in_brief(),
            "success_rate": round(100 * successes / calls, 2) if calls else 0.0,
            "avg_response_time_ms": self._mean_of_thousandths("response_time_us", "timed_calls"),
            "avg_ttft_ms": self._mean_of_thousandths("ttft_us", "streamed_calls"),
            "avg_tokens_per_second": self._mean_of_thousandths("tokens_per_1000_s", "paced_calls"),
            **{
                f"p{rank}_{name}_ms": ms for name in durations for rank, ms in zip(_RANKS, durations[name], strict=True)
            },
        }

    def _sum(self, name: str) -> int:
        return sum([part.sums[name] for part in self.parts])

    def _mean_of_thousandths(self, total: str, count: str) -> float:
        return round(self._sum(total) / (self._sum(count) or 1) / 1000, 2)
