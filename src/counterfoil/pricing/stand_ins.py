"""The high prices that a budget uses where the real ones are not known, and what reported costs teach about them."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from types import MappingProxyType

from msgspec.structs import replace

from counterfoil.core.money import MAX_AMOUNT, PICO_PER_USD
from counterfoil.core.usage import Bucket, Usage
from counterfoil.pricing.cost import BucketRates, Cost, Rates, cost_rounded_up

STAND_IN_RATES = Rates("stand-in", {"input": 15 * PICO_PER_USD, "output": 75 * PICO_PER_USD})
STAND_IN_FEES: Mapping[Bucket, int] = MappingProxyType(
    {"web_search": 25_000 * PICO_PER_USD, "file_search": 2500 * PICO_PER_USD}  # for a million uses
)

_MARGIN = 2  # for cache writes, long contexts and a provider's more expensive backends
_HIGHEST_FACTOR = 12  # no model's tokens cost more than this many times the stand-in rates
_REMEMBERED = 1024


def with_stand_in_fees(cost: Cost) -> Cost:
    """Return a cost in which each fee that has no known price counts at its stand-in."""
    unpriced = [line for line in cost.lines if line.rate is None and line.bucket in STAND_IN_FEES]
    if not unpriced or cost.amount is None:
        return cost
    fees = sum(cost_rounded_up(line.count, STAND_IN_FEES[line.bucket]) for line in unpriced)
    return replace(cost, amount=min(cost.amount + fees, MAX_AMOUNT), source="estimated")


class LearnedRates:
    """Upper bounds on the rates of models that have no price, from the costs that their provider has reported."""

    def __init__(self) -> None:
        self._rates: OrderedDict[Hashable, Rates] = OrderedDict()

    def get(self, model: Hashable) -> Rates:
        return self._rates.get(model, STAND_IN_RATES)

    def learn(self, model: Hashable, usage: Usage, cost: int, *, may_lower: bool) -> None:
        """Raise the model's rates if they fall short of this cost, or else lower them as far as it proves."""
        rates = self.get(model).rates.copy()
        prompt, output = usage.prompt_tokens or 0, usage.completion_tokens or 0
        expected = cost_rounded_up(prompt, rates["input"]) + cost_rounded_up(output, rates["output"])
        if cost > expected + cost_rounded_up(1, rates.get("request", 0)):
            rates = _covering(prompt, output, cost)
        elif may_lower:
            # Neither kind of token can have cost more than the whole call.
            counts: dict[Bucket, int] = {"input": prompt - (usage.cache_read_tokens or 0), "output": output}
            for bucket, count in counts.items():
                if count > 0:
                    rates[bucket] = min(rates[bucket], _MARGIN * cost * 1_000_000 // count)
        self._rates[model] = Rates("learned", rates)
        self._rates.move_to_end(model)
        if len(self._rates) > _REMEMBERED:
            self._rates.popitem(last=False)


def _covering(prompt: int, output: int, cost: int) -> BucketRates:
    """Return a multiple of the stand-in rates that covers a cost. One too high for tokens is a fee for each request."""
    rates = STAND_IN_RATES.rates
    usual = cost_rounded_up(prompt, rates["input"]) + cost_rounded_up(output, rates["output"])
    if cost > usual * _HIGHEST_FACTOR:
        return rates | {"request": cost * 1_000_000}
    factor = 1 if cost <= usual else -(-_MARGIN * cost // usual)
    return {bucket: rate * factor for bucket, rate in rates.items()}
