import pytest

from tests.support.gateway import Gateway, config_for
from tests.support.samples import (
    CHAT,
    CONVERSATIONS,
    EMBEDDINGS,
    MESSAGES,
    RESPONSES,
    completion,
    message,
    message_events,
    response,
)

PRICES = """
[models.cached]
providers = ["mock"]
input_cost_per_1m = 3
output_cost_per_1m = 15
cached_read_cost_per_1m = 0.30
cached_write_cost_per_1m = 3.75
long_context = { above_tokens = 200000, input_cost_per_1m = 6, output_cost_per_1m = 22.5 }

[models.voice]
providers = ["mock"]
input_cost_per_1m = 2
output_cost_per_1m = 10
audio_input_cost_per_1m = 40
audio_output_cost_per_1m = 80

[models.alias]
providers = [{ name = "mock", model = "gpt-4o-mini" }]
"""


@pytest.fixture(scope="module")
def gateway(provider_server, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("cost"), config_for(provider_server.url, PRICES)) as running:
        yield running


@pytest.fixture
def bill(gateway, provider):
    def bill(sample, model, usage):
        provider.replies((completion if sample is CHAT else message)(usage, model))
        return gateway.row(sample.call(gateway, model=model))

    return bill


def buckets(row):
    return {line["bucket"]: line["count"] for line in row["log_metadata"]["attempts"][0]["cost"]["lines"]}


@pytest.mark.parametrize("sample", [*CONVERSATIONS, EMBEDDINGS], ids=str)
def test_list_prices_apply_without_any_setting(gateway, provider, sample):
    provider.script = sample.script
    row = gateway.row(sample.call(gateway))
    assert (row["cost_usd"], row["cost_source"]) == (sample.cost_usd, "computed")
    assert row["log_metadata"]["attempts"][0]["cost"]["prices"].startswith("genai-prices ")


def test_cache_reads_and_writes_count_as_input_at_their_own_prices(bill):
    usage = {"input_tokens": 5, "cache_read_input_tokens": 128_955, "cache_creation_input_tokens": 1_253}
    row = bill(MESSAGES, "cached", usage | {"output_tokens": 0})
    assert (row["prompt_tokens"], row["cost_usd"]) == (130_213, 0.04340025)
    assert row["cache_savings_usd"] == 0.3481785


def test_cached_prompt_tokens_are_not_also_billed_in_full(bill):
    usage = {"prompt_tokens": 17_903, "completion_tokens": 0, "prompt_tokens_details": {"cached_tokens": 17_817}}
    row = bill(CHAT, "cached", usage)
    assert buckets(row) == {"input": 86, "cache_read": 17_817}
    assert row["cost_usd"] == 0.0056031


def test_an_hour_of_cache_above_the_cliff_costs_twice_the_higher_rate(bill):
    usage = {"input_tokens": 0, "output_tokens": 0, "cache_creation_input_tokens": 250_000}
    row = bill(MESSAGES, "cached", usage | {"cache_creation": {"ephemeral_1h_input_tokens": 250_000}})
    assert row["cost_usd"] == 3


@pytest.mark.parametrize(("tokens", "usd"), [(200_000, 0.600015), (200_001, 1.2000285)])
def test_the_cliff_reprices_the_whole_call(bill, tokens, usd):
    assert bill(MESSAGES, "cached", {"input_tokens": tokens, "output_tokens": 1})["cost_usd"] == usd


def test_reasoning_is_a_part_of_the_output(bill):
    usage = {"prompt_tokens": 0, "completion_tokens": 482, "completion_tokens_details": {"reasoning_tokens": 448}}
    row = bill(CHAT, "cached", usage)
    assert (row["completion_tokens"], row["reasoning_tokens"], row["cost_usd"]) == (482, 448, 0.00723)


def test_audio_has_its_own_prices(bill):
    audio = {"prompt_tokens_details": {"audio_tokens": 60}, "completion_tokens_details": {"audio_tokens": 15}}
    row = bill(CHAT, "voice", {"prompt_tokens": 100, "completion_tokens": 20, **audio})
    assert buckets(row) == {"input": 40, "audio_input": 60, "output": 5, "audio_output": 15}
    assert row["cost_usd"] == 0.00373


@pytest.mark.parametrize("reported", [0.123456789012, 0])
def test_a_reported_cost_wins(bill, reported):
    row = bill(CHAT, "cached", {"prompt_tokens": 100, "completion_tokens": 20, "cost": reported})
    assert (row["cost_usd"], row["cost_source"]) == (reported, "reported")


def test_later_usage_replaces_earlier_and_is_never_summed(gateway, provider):
    first = {"input_tokens": 3602, "cache_creation_input_tokens": 7, "output_tokens": 1}
    provider.streams(message_events(first, {"input_tokens": 10, "cache_read_input_tokens": 3592, "output_tokens": 9}))
    row = gateway.row(MESSAGES.call(gateway, model="cached", stream=True))
    assert buckets(row) == {"input": 10, "cache_read": 3592, "cache_write": 7, "output": 9}


def test_a_compaction_is_billed_but_not_counted(bill):
    compaction = {"type": "compaction", "input_tokens": 1000, "output_tokens": 100}
    row = bill(MESSAGES, "cached", {"input_tokens": 100, "output_tokens": 20, "iterations": [compaction]})
    assert (row["total_tokens"], row["cost_usd"]) == (120, 0.0051)


def test_a_model_without_a_price_costs_unknown_and_not_zero(bill):
    row = bill(CHAT, "home-made", {"prompt_tokens": 100, "completion_tokens": 20})
    assert (row["total_tokens"], row["cost_usd"], row["cost_source"]) == (120, None, "unknown")


def test_a_reply_without_usage_is_estimated(bill):
    row = bill(CHAT, "cached", None)
    assert row["cost_source"] == "estimated"
    assert row["cost_usd"] > 0


def test_an_alias_changes_only_the_model_and_is_priced_as_its_target(gateway, provider):
    provider.replies(completion(model=""))
    reply = gateway.http.post(CHAT.path, content=b'{"n": 1.50,  "model" : "alias", "x": {"model": "alias"}}')
    assert provider.received[0].body == b'{"n": 1.50,  "model" : "gpt-4o-mini", "x": {"model": "alias"}}'
    row = gateway.row(reply)
    assert (row["model"], row["cost_usd"], row["log_metadata"]["edits"]) == ("alias", CHAT.cost_usd, ["model_renamed"])


def test_an_image_made_by_a_tool_makes_the_cost_an_estimate(gateway, provider):
    provider.replies(response("resp_image", output=[{"type": "image_generation_call", "result": "aGk="}]))
    assert gateway.row(RESPONSES.call(gateway))["cost_source"] == "estimated"


def test_an_ollama_model_is_not_priced_as_the_hosted_one(gateway, provider):
    provider.replies(completion(model="deepseek-r1:7b"))
    assert gateway.row(CHAT.call(gateway, model="deepseek-r1:7b"))["cost_source"] == "unknown"
