"""A reservation covers all that a request can make its provider bill, and ordinary requests still pass."""

import base64
import io
import json
import time
import wave
from collections import Counter

import pytest

from tests.support.budgets import MODELS, at_once, dime, spend_of, unique
from tests.support.gateway import Gateway, config_for, eventually
from tests.support.nodes import cluster
from tests.support.pdf import pdf_file
from tests.support.people import bearer, code_of
from tests.support.samples import CHAT, MESSAGES, RESPONSES, completion, message, response

# A token of `plain` costs $0.000001 in and $0.00001 out, so that 100,000 tokens of input are ten cents.
CONFIG = """
[providers.openai]
preset = "openai"
base_url = "{url}"
api_key_env = "MOCK_KEY"

[providers.router]
preset = "openrouter"
base_url = "{url}"
api_key_env = "MOCK_KEY"

[providers.chat-only]
base_url = "{url}"
protocols = ["chat"]

[models."account/gpt-5"]
providers = [{{ name = "openai", model = "gpt-5" }}]

[models."acme/*"]
providers = ["router"]

[models.translated]
providers = ["chat-only"]
input_cost_per_1m = 1
output_cost_per_1m = 10
context_window = 300000

[models.plain]
providers = ["mock"]
input_cost_per_1m = 1
output_cost_per_1m = 10
context_window = 300000

[models.windowless]
providers = ["mock"]
input_cost_per_1m = 1
output_cost_per_1m = 10

[models.small-results]
providers = ["mock"]
input_cost_per_1m = 1
output_cost_per_1m = 10
context_window = 2000000
tool_result_tokens = 1000

[models."grok-*"]
providers = ["mock"]

[models.thinker]
providers = ["mock"]
input_cost_per_1m = 1
output_cost_per_1m = 10
max_reasoning_tokens = 20000

[models.own-fees]
providers = ["mock"]
input_cost_per_1m = 0
output_cost_per_1m = 10
image_output_cost_per_1m = 100
audio_input_cost_per_hour = 0.36
other_costs_per_1k = {{ code_execution = 200 }}
"""
LIMITS = {"completions": "max_tokens", "messages": "max_tokens", "responses": "max_output_tokens"}
SEARCH = {"type": "web_search_20250305", "name": "web_search"}
SHELL = {"type": "function", "name": "shell", "parameters": {}}


@pytest.fixture(scope="module")
def server(provider_server, tmp_path_factory):
    config = config_for(provider_server.url, MODELS + CONFIG.format(url=provider_server.url))
    with Gateway(tmp_path_factory.mktemp("bounds"), config) as running:
        yield running


@pytest.fixture
def gateway(server, provider):
    provider.script = answer
    return server


def answer(exchange, usage=None):
    reply = {"completions": completion(), "messages": message(), "responses": response(unique("resp"))}
    reply = reply[exchange.path.rpartition("/")[2]] | {"model": exchange.json["model"]}
    exchange.reply(reply | ({"usage": usage} if usage else {}))


def key_with(gateway, budget=1, **fields):
    return gateway.new_key(unique("key"), budget_usd=budget, **fields)


def call(gateway, sample, key=None, **fields):
    return sample.call(gateway, key or key_with(gateway), **{"model": "plain", LIMITS[str(sample)]: 100} | fields)


def reserved(gateway, reply):
    assert reply.status_code == 200, reply.text
    return gateway.row(reply)["log_metadata"]["budget"]["held_usd"]


def edits(gateway, reply):
    return gateway.row(reply)["log_metadata"].get("edits", [])


def says(sample, *blocks):
    return {"input" if sample is RESPONSES else "messages": [{"role": "user", "content": list(blocks)}]}


def pdf(*pages):
    return base64.b64encode(pdf_file(*pages)).decode()


def document(data):
    return {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": data}}


# Input that the provider stores or fetches


def stores_a_long_prompt(exchange):
    time.sleep(0.05)
    answer(exchange, {"input_tokens": 160_000, "output_tokens": 20})


def test_thirty_follow_ups_at_once_stay_within_the_cap(gateway, provider):
    provider.script, name = stores_a_long_prompt, unique("key")
    key = gateway.new_key(name, budget_usd=1)
    first = call(gateway, RESPONSES, key, model="gpt-5").json()["id"]
    replies = at_once(30, lambda: call(gateway, RESPONSES, key, model="gpt-5", previous_response_id=first))
    assert Counter(reply.status_code for reply in replies) == {200: 3, 429: 27}
    assert spend_of(gateway, name, 4)["total_spend_usd"] == 0.8008


def test_a_stored_response_keeps_its_size_after_a_restart_and_on_another_node(tmp_path, provider, postgres):
    provider.script = stores_a_long_prompt
    config = config_for(provider.url, CONFIG.format(url=provider.url))
    with cluster(tmp_path, postgres.new_database(), config) as (one, other):
        key = key_with(one, 2)
        first = call(one, RESPONSES, key).json()["id"]
        one.stop()
        one.start()
        for node in (one, other):
            assert 0.16 < reserved(node, call(node, RESPONSES, key, previous_response_id=first)) < 0.17


def test_a_background_response_gets_its_size_when_it_ends(start, provider):
    gateway = start(extra=CONFIG.format(url=provider.url))
    key = key_with(gateway)
    provider.replies(response("resp_late", status="queued", background=True, usage=None))
    call(gateway, RESPONSES, key, background=True)
    provider.replies(response("resp_late", model="plain", usage={"input_tokens": 50_000, "output_tokens": 9}))
    eventually(lambda: gateway.http.get("/v1/responses/resp_late", headers=bearer(key)).is_success)
    gateway.stop()
    gateway.start()
    provider.script = answer
    assert 0.05 < reserved(gateway, call(gateway, RESPONSES, key, previous_response_id="resp_late")) < 0.06


def test_an_item_counts_as_the_output_of_its_response(gateway, provider):
    provider.script = lambda exchange: answer(exchange, {"input_tokens": 160_000, "output_tokens": 40_000})
    key = key_with(gateway)
    item = {"type": "item_reference", "id": call(gateway, RESPONSES, key).json()["output"][0]["id"]}
    assert 0.04 < reserved(gateway, call(gateway, RESPONSES, key, input=[item])) < 0.05


UNSEEN = {
    "conversation": (RESPONSES, {"conversation": "conv_1"}),
    "template": (RESPONSES, {"prompt": {"id": "pmpt_1"}}),
    "unknown item": (RESPONSES, {"input": [{"type": "reasoning", "id": "rs_unknown", "summary": []}]}),
    "file id": (RESPONSES, says(RESPONSES, {"type": "input_file", "file_id": "file-1"})),
    "file URL": (RESPONSES, says(RESPONSES, {"type": "input_file", "file_url": "https://example.com/a.pdf"})),
    "chat file": (CHAT, says(CHAT, {"type": "file", "file": {"file_id": "file-1"}})),
    "video": (CHAT, says(CHAT, {"type": "video_url", "video_url": {"url": "https://example.com/a.mp4"}})),
    "FLAC": (CHAT, says(CHAT, {"type": "input_audio", "input_audio": {"data": "ZkxhQwAA", "format": "flac"}})),
    "document": (MESSAGES, says(MESSAGES, {"type": "document", "source": {"type": "file", "file_id": "file_1"}})),
    "damaged PDF": (MESSAGES, says(MESSAGES, document(pdf("text")[:80]))),
    "thread": (MESSAGES, {"thread": {"type": "continue", "previous_message_id": "msg_1"}}),
}


@pytest.mark.parametrize(("sample", "fields"), UNSEEN.values(), ids=UNSEEN)
def test_input_that_cannot_be_measured_counts_as_the_context_window(gateway, provider, sample, fields):
    key = key_with(gateway)
    assert reserved(gateway, call(gateway, sample, key, **fields)) == 0.301
    refusal = call(gateway, sample, key, model="windowless", **fields)
    assert (code_of(refusal), "`context_window`" in refusal.text) == ((403, "cost_not_bounded"), True)
    assert len(provider.received) == 1


def test_a_soft_budget_admits_what_has_no_bound(gateway, provider):
    fields = {"model": "windowless", "conversation": unique("conv"), "tools": [{"type": "web_search"}]}
    assert call(gateway, RESPONSES, key_with(gateway, budget_mode="soft"), **fields).status_code == 200
    assert "max_tool_calls" not in provider.received[0].json


def test_a_refusal_says_that_the_whole_window_was_counted(gateway):
    refusal = call(gateway, MESSAGES, model="claude-sonnet-4-5", **UNSEEN["document"][1])  # 200,000 only by default
    assert (code_of(refusal), "whole context window" in refusal.text) == ((429, "budget_exceeded"), True)


def test_escapes_do_not_hide_a_file(gateway):
    body = json.dumps({"model": "plain", "max_tokens": 100} | UNSEEN["document"][1]).replace("doc", r"d\u006fc")
    assert reserved(gateway, gateway.http.post(MESSAGES.path, content=body, headers=bearer(key_with(gateway)))) == 0.301


def test_the_context_window_caps_a_prompt_but_not_a_batch_of_embeddings(gateway, provider):
    assert reserved(gateway, call(gateway, RESPONSES, input="word " * 100_000)) == 0.301
    provider.replies({"data": [], "usage": {"prompt_tokens": 1}})
    batch = {"model": "plain", "input": ["word " * 1000] * 100}
    assert reserved(gateway, gateway.http.post("/v1/embeddings", json=batch, headers=bearer(key_with(gateway)))) > 0.5


@pytest.mark.parametrize("model", ["plain", "translated"])
def test_a_pdf_counts_by_its_pages_and_text_however_well_it_is_compressed(gateway, model):
    data = pdf("word " * 10_000, "word " * 10_000)
    assert len(data) < 2000
    assert 0.113 < reserved(gateway, call(gateway, MESSAGES, model=model, **says(MESSAGES, document(data)))) < 0.114


def test_an_agent_reads_a_small_pdf_under_a_dollar(gateway):
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": [document(pdf(*["word " * 400] * 3))]}
    fields = {"model": "claude-opus-5", "max_tokens": 64_000, "system": "rule " * 16_000, **says(MESSAGES, result)}
    assert call(gateway, MESSAGES, **fields).status_code == 200


def test_a_count_of_trimmed_input_does_not_bound_the_same_input_untrimmed(gateway):
    key, long = key_with(gateway), "word " * 20_000
    call(gateway, RESPONSES, key, input=long, truncation="auto")
    assert reserved(gateway, call(gateway, RESPONSES, key, input=long)) > 0.1
    assert reserved(gateway, call(gateway, RESPONSES, key, input=long)) < 0.002


def test_images_to_edit_count_when_they_are_named_by_id(gateway, provider):
    provider.replies({"data": [{"b64_json": "AA=="}]})
    edit = {"model": "plain", "prompt": "Join them.", "images": [{"file_id": "file-1"}] * 10}
    reply = gateway.http.post("/v1/images/edits", json=edit, headers=bearer(key_with(gateway)))
    assert 0.14 < reserved(gateway, reply) < 0.15  # of which $0.08 is the output


def test_audio_counts_by_its_length(gateway):
    with wave.open(file := io.BytesIO(), "wb") as audio:
        audio.setparams((1, 1, 10, 0, "NONE", ""))  # ten bytes a second
        audio.writeframes(bytes(20_000))
    block = {"type": "input_audio", "input_audio": {"data": base64.b64encode(file.getvalue()).decode()}}
    assert 0.101 < reserved(gateway, call(gateway, CHAT, **says(CHAT, block))) < 0.102
    assert 0.21 < reserved(gateway, call(gateway, CHAT, model="own-fees", **says(CHAT, block))) < 0.22


# Tools that the provider runs


def searches_all_it_may(exchange):
    """Each search adds 16,000 tokens, and the model reads everything again after each."""
    request = exchange.json
    uses = min(request["tools"][0].get("max_uses") or request.get("max_tool_calls") or 50, 50)
    tokens = sum(len(exchange.body) + 16_000 * done for done in range(uses + 1))
    usage = {"input_tokens": tokens, "output_tokens": request.get("max_tokens") or request["max_output_tokens"]}
    time.sleep(0.05)
    if exchange.path.endswith("messages"):
        return exchange.reply(message(usage | {"server_tool_use": {"web_search_requests": uses}}, request["model"]))
    output = [{"type": "web_search_call", "action": {"type": "search"}}] * uses
    return exchange.reply(response(unique("resp"), model=request["model"], usage=usage, output=output))


@pytest.mark.parametrize(
    ("sample", "model", "tool"),
    [
        (MESSAGES, "claude-opus-5", SEARCH | {"max_uses": 8}),  # as Claude Code asks
        (MESSAGES, "claude-haiku-4-5", SEARCH),
        (RESPONSES, "gpt-5", {"type": "web_search"}),
    ],
)
def test_searches_at_once_pass_and_stay_within_the_cap(gateway, provider, sample, model, tool):
    provider.script, name = searches_all_it_may, unique("key")
    key = gateway.new_key(name, budget_usd=1)
    replies = at_once(12, lambda: call(gateway, sample, key, model=model, tools=[tool], **{LIMITS[str(sample)]: 4000}))
    passed = [reply for reply in replies if reply.is_success]
    assert 0.4 < spend_of(gateway, name, len(passed))["total_spend_usd"] <= 1
    assert "budget_limited_tools" in edits(gateway, passed[0])


def test_a_search_with_no_known_fee_counts_at_a_stand_in(gateway, provider):
    provider.script = searches_all_it_may
    name = unique("key")
    key = gateway.new_key(name, budget_usd=1)
    replies = at_once(30, lambda: call(gateway, MESSAGES, key, model="dime", tools=[SEARCH | {"max_uses": 10}]))
    searches = sum(request.json["tools"][0]["max_uses"] for request in provider.received)
    spend = spend_of(gateway, name, sum(reply.is_success for reply in replies))["total_spend_usd"]
    assert 0.3 <= searches * 0.01 <= spend <= 1


@pytest.mark.parametrize(
    ("tool", "item", "fee"),
    [
        ({"type": "code_interpreter", "container": {"type": "auto", "memory_limit": "4g"}}, "code_interpreter", 0.12),
        ({"type": "image_generation"}, "image_generation", 0.25),
        ({"type": "file_search", "max_num_results": 1}, "file_search", 0.0025),
        ({"type": "map_lookup"}, "map_lookup", 0.025),
    ],
)
def test_other_unknown_fees_count_at_stand_ins(gateway, provider, tool, item, fee):
    provider.replies(response(unique("resp"), model="plain", output=[{"type": f"{item}_call"}]))
    row = gateway.row(call(gateway, RESPONSES, tools=[tool], max_tool_calls=1))
    assert (row["cost_usd"], row["cost_source"]) == (round(fee + 0.0003, 4), "estimated")


def test_an_operators_own_fees_are_reserved_for(gateway):
    reply = call(gateway, RESPONSES, model="own-fees", tools=[{"type": "code_interpreter"}], max_tool_calls=3)
    assert 3 * 0.2 + 0.01 < reserved(gateway, reply) < 0.65


def test_a_limit_that_fits_is_left_alone(gateway, provider):
    reply = call(gateway, MESSAGES, model="claude-haiku-4-5", tools=[SEARCH | {"max_uses": 3}])
    assert (provider.received[0].json["tools"], edits(gateway, reply)) == ([SEARCH | {"max_uses": 3}], [])


def test_an_agent_keeps_its_search_tool_until_the_budget_is_nearly_spent(gateway, provider):
    codex = {"model": "gpt-5.3-codex", "instructions": "rule " * 9000, "tools": [SHELL, {"type": "web_search"}]}
    assert RESPONSES.call(gateway, key_with(gateway), **codex).status_code == 200
    assert (provider.received[0].json["tools"], provider.received[0].json["max_tool_calls"]) == (codex["tools"], 1)
    last = RESPONSES.call(gateway, key_with(gateway, 0.1), **codex)
    assert (provider.received[1].json["tools"], "budget_removed_tools" in edits(gateway, last)) == ([SHELL], True)
    forced = RESPONSES.call(gateway, key_with(gateway, 0.1), **codex, tool_choice={"type": "web_search"})
    assert code_of(forced) == (429, "budget_exceeded")


FETCH = {"type": "web_fetch_20250910", "name": "web_fetch", "max_uses": 1}
ADVISOR = {"type": "advisor_20260301", "name": "advisor", "model": "claude-fable-5", "max_uses": 2}
CONTAINER = {"type": "code_interpreter", "container": {"type": "auto", "memory_limit": "64g"}}
ONCE = {"max_tool_calls": 1}
TOOLS = {  # with the least that one request can be billed, in dollars
    "fetch": (MESSAGES, {"tools": [FETCH]}, 0.3),
    "MCP servers": (MESSAGES, {"mcp_servers": [{"type": "url", "url": "https://example.com", "name": "a"}]}, 3),
    "code execution": (MESSAGES, {"tools": [{"type": "code_execution_20260120", "name": "code_execution"}]}, 0.44),
    "advisor": (MESSAGES, {"tools": [ADVISOR | {"max_tokens": 10_000}]}, 1),
    "file search": (RESPONSES, {"tools": [{"type": "file_search", "max_num_results": 50}]} | ONCE, 0.2),
    "container": (RESPONSES, {"tools": [CONTAINER]} | ONCE, 1.92),
    "image": (RESPONSES, {"tools": [{"type": "image_generation"}]} | ONCE, 0.25),
    "added later": (RESPONSES, {"input": [{"type": "additional_tools", "tools": [{"type": "mcp"}]}]} | ONCE, 0.3),
    "search options": (CHAT, {"web_search_options": {}}, 0.04),
    "plugin": (CHAT, {"plugins": [{"id": "web", "max_results": "50"}]}, 0.2),
    "OpenRouter's": (CHAT, {"tools": [{"type": "openrouter:web_search"}], "max_tool_calls": 4.0}, 0.26),
}


@pytest.mark.parametrize(("sample", "fields", "billed"), TOOLS.values(), ids=TOOLS)
def test_every_tool_of_the_provider_is_reserved_for(gateway, sample, fields, billed):
    assert billed < reserved(gateway, call(gateway, sample, key_with(gateway, 10), **fields)) < billed * 8


def test_an_advisor_gets_an_output_limit(gateway, provider):
    call(gateway, MESSAGES, tools=[ADVISOR])
    assert provider.received[0].json["tools"] == [ADVISOR | {"max_uses": 1, "max_tokens": 8192}]


def test_an_admin_can_say_how_large_results_are(gateway):
    refusal = call(gateway, MESSAGES, model="claude-sonnet-4-6", tools=[FETCH])
    assert (refusal.status_code, "`tool_result_tokens`" in refusal.text) == (429, True)
    assert reserved(gateway, call(gateway, MESSAGES, model="small-results", tools=[FETCH])) < 0.1


@pytest.mark.parametrize("fields", [{"tools": [{"type": "browser_search"}]}, {"plugins": [{"id": "fusion"}]}], ids=str)
def test_a_tool_that_nothing_limits_is_refused(gateway, provider, fields):
    refusal = call(gateway, CHAT, **fields)
    assert (code_of(refusal), "soft" in refusal.text, provider.received) == ((403, "cost_not_bounded"), True, [])


# Multipliers


@pytest.mark.parametrize("field", ["n", "best_of"])
@pytest.mark.parametrize("three", ["3", "3.0", "3e0", '"3"', '" 3"', '"3.0"', '"+3"', "2.5"])
def test_a_count_multiplies_however_it_is_spelt(gateway, provider, field, three):
    body = f'{{"model":"dime","max_tokens":"1000","{field}":{three}}}'
    gateway.http.post(CHAT.path, content=body, headers=bearer(key_with(gateway, 0.15)))
    assert provider.received[0].json["max_tokens"] == 500


@pytest.mark.parametrize("count", ["0x3", [3], "NaN"], ids=str)
def test_a_count_that_cannot_be_read_is_refused(gateway, count):
    assert code_of(dime(gateway, key_with(gateway), n=count)) == (400, "ambiguous_request")


def test_a_tier_that_the_account_may_default_to_is_reserved_for_or_ruled_out(gateway, provider):
    fields = {"model": "account/gpt-5", "max_tokens": 30_000}
    assert 0.6 < reserved(gateway, call(gateway, CHAT, **fields)) < 0.61
    assert "service_tier" not in provider.received[0].json
    tight = call(gateway, CHAT, key_with(gateway, 0.5), **fields)
    assert (provider.received[1].json["service_tier"], provider.received[1].json["max_tokens"]) == ("default", 30_000)
    assert "budget_set_tier" in edits(gateway, tight)
    call(gateway, CHAT, key_with(gateway, 0.5), service_tier="priority", **fields)
    assert provider.received[2].json["service_tier"] == "priority"
    assert provider.received[2].json["max_tokens"] < 25_000


@pytest.mark.parametrize(
    ("fields", "output_usd"),
    [
        ({}, 0.275),  # the workspace may default to the US
        ({"inference_geo": "global"}, 0.25),
        ({"inference_geo": "global", "speed": "fast"}, 0.5),
        ({"inference_geo": "global", "fallbacks": [{"model": "claude-fable-5"}]}, 0.25 + 0.5 + 0.125),
        ({"inference_geo": "global", "fallbacks": "default"}, 0.25 + 0.25 + 0.0625),
    ],
    ids=str,
)
def test_region_speed_and_fallbacks_count(gateway, fields, output_usd):
    reply = call(gateway, MESSAGES, model="claude-opus-5", max_tokens=10_000, **fields)
    assert output_usd < reserved(gateway, reply) < output_usd + 0.005


def test_the_limit_of_a_fallback_is_lowered_too(gateway, provider):
    call(gateway, MESSAGES, model="dime", fallbacks=[{"model": "dime", "max_tokens": 64_000}])
    sent = provider.received[0].json
    assert (sent["max_tokens"], sent["fallbacks"]) == (100, [{"model": "dime", "max_tokens": 5000}])


def test_compaction_counts_once_the_input_can_reach_its_trigger(gateway):
    compact = {"edits": [{"type": "compact_20260112", "trigger": {"type": "input_tokens", "value": 50_000}}]}
    short, long = (call(gateway, MESSAGES, context_management=compact, system="x" * size) for size in (40_000, 60_000))
    assert (round(reserved(gateway, short), 2), round(reserved(gateway, long), 2)) == (0.04, 0.12)


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        (says(MESSAGES, {"type": "document", "source": {"type": "file", "file_id": "f"}}), "in the request itself"),
        (says(MESSAGES, {"type": "text", "text": "word " * 40_000}), "each byte of new text"),
        ({"tools": [{"type": "code_execution_20250825", "name": "code_execution"}]}, "`tool_result_tokens`"),
        ({"model": "grok-4-0709"}, "`max_reasoning_tokens`"),
        ({"model": "acme/grok-9"}, "`counterfoil prices update`"),
    ],
    ids=["file", "long text", "code", "reasoning", "no price"],
)
def test_a_refusal_with_nothing_spent_says_why(gateway, fields, advice):
    refusal = call(gateway, MESSAGES, **{"model": "claude-opus-4-8"} | fields)
    assert (refusal.status_code, advice in refusal.text) == (429, True)


def test_input_that_takes_nearly_half_of_the_cap_leaves_room_for_an_answer(gateway, provider):
    long_text = says(CHAT, {"type": "text", "text": "word " * 9200})  # $0.046
    assert CHAT.call(gateway, key_with(gateway, 0.1), model="plain", **long_text).is_success
    assert provider.received[0].json["max_tokens"] == 4096


# Reasoning that the output limit leaves out


def test_grok_stays_within_the_cap_when_it_reasons_past_its_limit(gateway, provider):
    def reasons(exchange):
        time.sleep(0.05)
        details = {"completion_tokens_details": {"reasoning_tokens": 100_000}}
        answer(exchange, {"prompt_tokens": 0, "completion_tokens": 100, "total_tokens": 100_100} | details)

    provider.script, name = reasons, unique("key")
    key = gateway.new_key(name, budget_usd=1)
    replies = at_once(10, lambda: call(gateway, CHAT, key, model="grok-4.3"))
    assert Counter(reply.status_code for reply in replies) == {200: 3, 429: 7}
    assert spend_of(gateway, name, 3)["total_spend_usd"] == 0.75075


@pytest.mark.parametrize(
    ("model", "fields", "extra_usd"),
    [
        ("grok-4-fast-non-reasoning", {}, 0),
        ("grok-4-fast-non-reasoning", {"tools": [SHELL]}, 0.065),
        ("thinker", {}, 0.2),
        ("thinker", {"n": 2}, 0.4),
    ],
)
def test_only_output_that_the_limit_leaves_out_is_reserved_on_top(gateway, model, fields, extra_usd):
    assert extra_usd < reserved(gateway, call(gateway, CHAT, model=model, **fields)) < extra_usd + 0.01


# A model with no price, at a provider that reports costs


def charges(per_million):
    def script(exchange):
        tokens = min(exchange.json["max_tokens"], exchange.json.get("seed", 10**6))
        answer(exchange, {"prompt_tokens": 10, "completion_tokens": tokens, "cost": tokens * per_million / 1e6})

    return script


def test_an_unpriced_model_gets_a_limit_by_a_high_price(gateway, provider):
    provider.script = charges(75)
    assert call(gateway, CHAT, key_with(gateway, 0.05), model="acme/new").status_code == 200
    reply = call(gateway, CHAT, key_with(gateway, 0.05), model="acme/new", max_tokens=100_000)
    assert 0.04 < gateway.row(reply)["cost_usd"] <= 0.05


@pytest.mark.parametrize("per_million", [1, 300])
def test_its_reported_costs_move_that_price(gateway, provider, per_million):
    provider.script, model = charges(per_million), unique("acme/model")
    CHAT.call(gateway, model=model, max_tokens=1000)
    reply = call(gateway, CHAT, key_with(gateway, 0.5), model=model, max_tokens=1_000_000)
    assert 0.1 < gateway.row(reply)["cost_usd"] <= 0.5
