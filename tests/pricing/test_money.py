from decimal import Decimal
from fractions import Fraction
from typing import get_args

import msgspec
from hypothesis import given
from hypothesis import strategies as st

from counterfoil.config import Prices, Provider, Target
from counterfoil.core.usage import Bucket, Usage
from counterfoil.pricing.pricer import Pricer, RateKey
from counterfoil.profiles.providers import CUSTOM
from counterfoil.wire.usage import read_cost

INPUT_BUCKETS = [bucket for bucket in get_args(Bucket) if "input" in bucket or "cache" in bucket]
counts = st.integers(0, 5_000_000)
prices = st.decimals(0, 1000, places=6)
usages = st.builds(Usage, **{name: st.none() | counts for name in Usage.__struct_fields__ if name.endswith("_tokens")})


@given(usages)
def test_every_token_falls_in_exactly_one_bucket(usage):
    buckets = usage.buckets()
    cached = (usage.cache_read_tokens or 0) + (usage.cache_write_tokens or 0)
    assert sum(buckets.pop(name, 0) for name in INPUT_BUCKETS) == max(usage.prompt_tokens or 0, cached)
    assert buckets.pop("citation", 0) == (usage.citation_tokens or 0)
    assert sum(buckets.values()) == (usage.completion_tokens or 0)


@given(counts, counts, counts, prices, prices, prices)
def test_cost_is_exact(fresh, cached, output, input_price, cache_price, output_price):
    own = Prices(input_cost_per_1m=input_price, cached_read_cost_per_1m=cache_price, output_cost_per_1m=output_price)
    rate_key = RateKey(Target(Provider("local", "http://127.0.0.1/v1"), prices=own), "unlisted")
    usage = Usage(prompt_tokens=fresh + cached, cache_read_tokens=cached, completion_tokens=output)
    cost = Pricer(lambda provider, model: Target(provider)).cost(rate_key, usage)
    per_million = fresh * Fraction(input_price) + cached * Fraction(cache_price) + output * Fraction(output_price)
    assert cost.amount == per_million * 10**6


@given(st.integers(0, 10**14))
def test_a_reported_cost_keeps_every_digit(picodollars):
    usage = msgspec.json.decode(f'{{"cost": {Decimal(picodollars).scaleb(-12)}}}')
    assert read_cost(usage, CUSTOM) == picodollars
