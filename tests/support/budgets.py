"""A model whose arithmetic is easy: input is free, and 1,000 tokens of output cost ten cents."""

import uuid
from concurrent.futures import ThreadPoolExecutor

from tests.support.gateway import eventually
from tests.support.samples import CHAT, completion

MODELS = """
[models.dime]
providers = ["mock"]
input_cost_per_1m = 0
output_cost_per_1m = 100

[models.gratis]
providers = ["mock"]
input_cost_per_1m = 0
output_cost_per_1m = 0
"""


def unique(prefix):
    return f"{prefix}-{uuid.uuid4().hex[:8]}"


def uses_its_limit(exchange):
    """A provider whose every answer is as long as it may be."""
    exchange.reply(completion({"prompt_tokens": 10, "completion_tokens": exchange.json["max_tokens"]}, "dime"))


def dime(gateway, key, run=None, **fields):
    return CHAT.call(gateway, key, run and {"x-correlation-id": run}, **{"model": "dime", "max_tokens": 1000} | fields)


def statuses(count, call):
    return [call().status_code for _ in range(count)]


def at_once(count, call):
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: call(), range(count)))


def spend_of(gateway, name, calls, kind="api-keys"):
    """Its line of the summary, once that counts so many calls."""

    def fetch():
        [line] = [each for each in gateway.http.get(f"/api/{kind}/spend/summary").json() if each["name"] == name]
        return line["total_requests"] >= calls and line

    return eventually(fetch)
