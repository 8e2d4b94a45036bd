"""The high prices that a budget uses where the real ones are not known, and what reported costs teach about them."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from types import MappingProxyType

from counterfoil.core.money import PICO_PER_USD
from counterfoil.core.usage import Bucket, Usage
from counterfoil.pricing.cost import BucketRates, Cost, Rates, cost_rounded_up

STAND_IN_RATES = Rates("stand-in", {"input": 15 * PICO_PER_USD, "output": 75 * PICO_PER_USD})
STAND_IN_FEES: Mapping[Bucket, int] = MappingProxyType(
    {"web_search": 25_000 * PICO_PER_USD, "file_search": 2500 * PICO_PER_USD}  # for a million uses
)

_CENT = PICO_PER_USD // 100
_CONTAINER_CENTS = MappingProxyType({"1g": 3, "4g": 12, "16g": 48, "64g": 192})  # OpenAI's, by memory
_IMAGE_CENTS = 25  # for the largest image of gpt-image-1, at its highest quality

_MARGIN = 2  # for cache writes, long contexts and a provider's more expensive backends
_HIGHEST_FACTOR = 12  # no model's tokens cost more than this many times the stand-in rates
_REMEMBERED = 1024


def is_stand_in(rates: Rates) -> bool:
    return rates.origin == STAND_IN_RATES.origin


def container_fee(memory_limit: str) -> int:
    """Return the fee for one session of a container that runs code, in picodollars."""
    return _CONTAINER_CENTS.get(memory_limit, _CONTAINER_CENTS["1g"]) * _CENT


def stand_in_fees(cost: Cost, memory_limit: str) -> int:
    """Return what a cost lacks if each use of a tool that has no known price counts at a high one."""
    fees = 0
    for part in cost.missing:
        if part.name == "code_execution":
            fees += container_fee(memory_limit)
        elif part.name == "image_generation":
            fees += (part.count or 0) * _IMAGE_CENTS * _CENT
        elif part.name == "file_search":
            fees += cost_rounded_up(part.count or 0, STAND_IN_FEES["file_search"])
        elif part.name == "web_search" or (part.setting == "other_costs_per_1k" and "." not in part.name):
            fees += cost_rounded_up(part.count or 0, STAND_IN_FEES["web_search"])  # a name with a dot is no tool's
    return fees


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
        self._rates[model] = Rates(STAND_IN_RATES.origin, rates)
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
