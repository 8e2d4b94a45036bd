"""What providers bill for each spelling of usage, each tier and region, and each tool, through a real server."""

import base64
import io
import wave

import pytest

from tests.support.budgets import unique
from tests.support.gateway import Gateway
from tests.support.people import bearer
from tests.support.provider import named_events
from tests.support.samples import HELLO, chunk, completion, message, message_events, response, response_events

PRESETS = ("openai", "anthropic", "azure", "bedrock", "gemini", "mistral", "moonshot")
# The name that clients use: the preset, the provider's name for the model, and the operator's prices.
MODELS = {
    "fable": ("anthropic", "claude-fable-5", ""),
    "own-fable": ("anthropic", "claude-fable-5", "input_cost_per_1m = 8\noutput_cost_per_1m = 40"),
    "sonnet": ("anthropic", "claude-sonnet-4-6", ""),
    "own-sonnet": ("anthropic", "claude-sonnet-4-6", "input_cost_per_1m = 2\noutput_cost_per_1m = 10"),
    "haiku": ("anthropic", "claude-haiku-4-5", ""),
    "opus": ("anthropic", "claude-opus-4-8", ""),
    "bedrock-global": ("bedrock", "global.anthropic.claude-sonnet-4-6", ""),
    "bedrock-us": ("bedrock", "us.anthropic.claude-sonnet-4-6", ""),
    "bedrock-own": ("bedrock", "house", "input_cost_per_1m = 2\noutput_cost_per_1m = 8"),
    "voxtral": ("mistral", "voxtral-small-latest", ""),
    "kimi": ("moonshot", "kimi-k3", ""),
    "gemini": ("gemini", "models/gemini-3-flash-preview", ""),
    "azure": ("azure", "gpt-4.1", ""),
    "gpt-4.1": ("openai", "gpt-4.1", ""),
    "own-4.1": ("openai", "gpt-4.1", "input_cost_per_1m = 2\noutput_cost_per_1m = 8"),
    "own-audio": ("openai", "gpt-audio", "input_cost_per_1m = 2\noutput_cost_per_1m = 8"),
    "gpt-5": ("openai", "gpt-5", ""),
    "costly-tool": ("openai", "gpt-5", "other_costs_per_1k = { teleport = 2000 }"),
    "searcher": ("openai", "gpt-5-search-api", ""),
    "sol": ("openai", "gpt-6.1-sol", ""),
    "newer-sol": ("openai", "gpt-6.2-sol", ""),
    "unlisted": ("openai", "house", ""),
    "plain": ("openai", "house", "input_cost_per_1m = 2\noutput_cost_per_1m = 8\ncached_write_cost_per_1m = 2.5"),
    "plain-claude": ("anthropic", "house", "input_cost_per_1m = 2\noutput_cost_per_1m = 8"),
    "full": (
        "openai",
        "house",
        """input_cost_per_1m = 2
        output_cost_per_1m = 8
        reasoning_cost_per_1m = 3
        cached_write_12h_cost_per_1m = 7
        file_search_cost_per_1k = 4
        other_costs_per_1k = { code_execution = 30, "usage.gpu_slices" = 1, "usage.retries" = 0 }
        price_variants = [
            { from_date = 2999-01-01, multiplier = 10 },
            { above_tokens = 5000, input_cost_per_1m = 4 },
            { above_tokens = 50000, input_cost_per_1m = 6 },
            { service_tier = "priority", multiplier = 3 },
            { service_tier = "flex", input_cost_per_1m = 0.5, output_cost_per_1m = 1 },
        ]""",
    ),
    "per-request": ("openai", "house", "input_cost_per_1m = 2\noutput_cost_per_1m = 8\nrequest_cost_per_1k = 5"),
}
PATHS = {"chat.completion": "chat/completions", "message": "messages", "response": "responses"}


@pytest.fixture(scope="module")
def server(provider_server, tmp_path_factory):
    config = "".join(
        f'[providers.{name}]\npreset = "{name}"\nbase_url = "{provider_server.url}"\napi_key_env = "MOCK_KEY"\n'
        for name in PRESETS
    )
    for name, (preset, model, prices) in MODELS.items():
        config += f'[models."{name}"]\nproviders = [{{ name = "{preset}", model = "{model}" }}]\n{prices}\n'
    with Gateway(tmp_path_factory.mktemp("bills"), config) as gateway:
        yield gateway


@pytest.fixture
def call(server, provider):
    def call(model, reply, events=None, headers=None, key=None, **fields):
        """Have the provider answer with `reply`, or stream `events` in its protocol, and return the row."""
        path = PATHS[reply.get("object") or reply["type"]]
        if events:
            provider.streams(events, headers=headers)
        else:
            provider.replies(reply, headers=headers)
        prompt = {"input": "Hello"} if path == "responses" else {"messages": HELLO, "max_tokens": 100}
        request = {"model": model, "stream": bool(events), **prompt, **fields}
        answer = server.http.post(f"/v1/{path}", json=request, headers=bearer(key) if key else {})
        assert answer.status_code == 200, answer.text
        return server.row(answer)

    return call


def tokens(tokens_in, tokens_out, **more):
    return {"input_tokens": tokens_in, "output_tokens": tokens_out, **more}


def chat(tokens_in, tokens_out, model="", service_tier=None, **more):
    usage = {"prompt_tokens": tokens_in, "completion_tokens": tokens_out, **more}
    return completion(usage, model) | {"service_tier": service_tier}


def items(*kinds, usage=None, **fields):
    output = [kind if isinstance(kind, dict) else {"type": kind} for kind in kinds]
    return response(**{"model": "", "output": output, "usage": usage or tokens(1000, 100)} | fields)


def attempt(model, tokens_in, tokens_out, kind="message"):
    return tokens(tokens_in, tokens_out, type=kind, model=f"claude-{model}")


def handover(category, source="fable-5", to="opus-4-8"):
    models = {"from": {"model": f"claude-{source}"}, "to": {"model": f"claude-{to}"}}
    return {"type": "fallback", **models, "trigger": {"type": "refusal", "category": category}}


def fallback(*earlier, blocks=()):
    iterations = [*earlier, attempt("opus-4-8", 20000, 1000, "fallback_message")]
    return message(tokens(20000, 1000, iterations=iterations), "claude-opus-4-8", content=list(blocks))


def refusal(category, tokens_out=0):
    details = {"type": "refusal", "category": category}
    return message(tokens(20000, tokens_out), "", content=[], stop_reason="refusal", stop_details=details)


def server_tools(*names, **usage):
    return message(tokens(1000, 100, **usage), "", content=[{"type": "server_tool_use", "name": n} for n in names])


def missing(row):
    return {part["name"]: part.get("count") for part in row["log_metadata"]["attempts"][-1]["cost"]["missing"]}


WRITES_12H = {"cache_write_tokens": 100000, "cache_write_tokens_details": {"ttl_12h_tokens": 100000}}
IMAGE_TOOL = {"image_gen": tokens(100, 1000, total_tokens=1100), "web_search": {"num_requests": 0}}
COMPUTED = {
    "declined attempt": ("fable", fallback(attempt("fable-5", 20000, 300)), 0.34),
    "declined attempt at own prices": ("own-fable", fallback(attempt("fable-5", 20000, 300)), 0.172 + 0.125),
    "declined attempt in two entries": (
        "fable",
        fallback(attempt("fable-5", 10000, 300), attempt("fable-5", 10000, 0), blocks=[handover("cyber")]),
        0.34,
    ),
    "answer in two entries": ("fable", fallback(attempt("fable-5", 20000, 300), attempt("opus-4-8", 9, 9)), 0.34),
    "declined for bio": ("fable", fallback(attempt("fable-5", 20000, 0), blocks=[handover("bio")]), 0.325),
    "declined for cyber": ("fable", fallback(attempt("fable-5", 20000, 0), blocks=[handover("cyber")]), 0.125),
    "declined twice": (
        "fable",
        fallback(
            attempt("fable-5", 20000, 0),
            attempt("opus-5", 20000, 0),
            blocks=[handover("cyber", to="opus-5"), handover("bio", "opus-5")],
        ),
        0.225,
    ),
    "sent straight to the fallback": ("own-fable", fallback(), 0.125),
    **{f"{kind} refusal": ("fable", refusal(kind), 0) for kind in ("cyber", "cryptanalysis", "general_harms", None)},
    **{f"{kind} refusal": ("fable", refusal(kind), 0.2) for kind in ("bio", "frontier_llm", "reasoning_extraction")},
    "refusal after output": ("fable", refusal("cyber", 100), 0.205),
    "reads at the top": ("kimi", chat(100000, 100, cached_tokens=90000), 0.0585),
    "reads beside a zero": (
        "kimi",
        chat(100000, 100, cache_read_input_tokens=90000, prompt_tokens_details={"cached_tokens": 0}),
        0.0585,
    ),
    "reads outside the prompt": ("kimi", chat(10000, 100, cache_read_input_tokens=90000, total_tokens=100100), 0.0585),
    "Alibaba's writes": ("plain", chat(10000, 0, prompt_tokens_details={"cache_creation_input_tokens": 10000}), 0.025),
    "LiteLLM's writes": (
        "plain",
        chat(10000, 0, prompt_tokens_details={"cache_creation_tokens": 10000}, cache_creation_input_tokens=10000),
        0.025,
    ),
    "LiteLLM's 1-hour writes": (
        "plain",
        chat(
            10000,
            0,
            cache_creation_input_tokens=10000,
            prompt_tokens_details={"cache_creation_token_details": {"ephemeral_1h_input_tokens": 10000}},
        ),
        0.04,
    ),
    "12-hour writes": ("sol", items(usage=tokens(100000, 0, input_tokens_details=WRITES_12H)), 0.5),
    "cheaper 12-hour writes": ("newer-sol", items(usage=tokens(100000, 0, input_tokens_details=WRITES_12H)), 0.4),
    "own 12-hour writes": ("full", items(usage=tokens(100000, 0, input_tokens_details=WRITES_12H)), 0.7),
    "US inference": ("sonnet", message(tokens(1000, 1000, inference_geo="us"), ""), 0.0198),
    "US inference at own prices": ("own-sonnet", message(tokens(1000, 1000, inference_geo="us"), ""), 0.0132),
    "US inference before 4.6": ("haiku", message(tokens(1000, 1000, inference_geo="us"), ""), 0.006),
    "US inference and a search": (
        "sonnet",
        message(tokens(1000, 1000, inference_geo="us", server_tool_use={"web_search_requests": 1}), ""),
        0.0298,
    ),
    "fast US inference": ("opus", message(tokens(1000, 1000, inference_geo="us", speed="fast"), ""), 0.066),
    "global inference": ("sonnet", message(tokens(1000, 1000, inference_geo="global"), ""), 0.018),
    "Bedrock's global prefix": ("bedrock-global", message(tokens(1000, 1000), "claude-sonnet-4-6"), 0.018),
    "Bedrock's US prefix": ("bedrock-us", message(tokens(1000, 1000, inference_geo="us"), "claude-sonnet-4-6"), 0.0198),
    "Gemini's prefix": ("gemini", chat(1000, 1000), 0.0035),
    "priority at Azure": ("azure", chat(1000, 1000, service_tier="priority"), 0.0175),
    "priority at own prices": ("own-4.1", chat(1000, 1000, service_tier="priority"), 0.0175),
    "priority at Bedrock": ("bedrock-own", chat(1000, 1000, service_tier="priority"), 0.0175),
    "priority at Anthropic": ("sonnet", message(tokens(1000, 1000, service_tier="priority"), ""), 0.018),
    "audio by the second": (
        "voxtral",
        chat(1000, 0, total_tokens=1375, prompt_audio_seconds=30, prompt_tokens_details={"audio_tokens": 375}),
        0.0021,
    ),
    "own priority multiplier": ("full", chat(10000, 1000, service_tier="priority"), 0.144),
    "own flex prices": ("full", chat(1000, 1000, service_tier="flex"), 0.0015),
    "own second size": ("full", chat(100000, 0), 0.6),
    "own reasoning price": ("full", chat(0, 1000, completion_tokens_details={"reasoning_tokens": 1000}), 0.003),
    "own request fee": ("per-request", chat(1000, 1000), 0.015),
    "own price for an unknown count": ("full", chat(1000, 1000, gpu_slices=5, retries=2), 0.015),
    "file searches": ("gpt-5", items("file_search_call", "file_search_call"), 0.00725),
    "own tool fees": ("full", items("file_search_call", "code_interpreter_call"), 0.0368),
    "tools that have no fee": (
        "gpt-5",
        items("function_call", "mcp_call", "shell_call", tools=[{"type": "file_search"}]),
        0.00225,
    ),
    "searches that the provider counted": (
        "gpt-5",
        items("web_search_call", tool_usage={"web_search": {"num_requests": 3}}),
        0.03225,
    ),
    "an image tool's tokens": (
        "gpt-5",
        items(
            "image_generation_call", tool_usage=IMAGE_TOOL, tools=[{"type": "image_generation", "model": "gpt-image-1"}]
        ),
        0.00225 + 0.0405,
    ),
    "code that serves a fetch": ("sonnet", server_tools("code_execution", "web_fetch"), 0.0045),
    "timings and totals": ("plain", chat(1000, 1000, total_tokens=2000, queue_time=0.2, tokens_per_second=40), 0.01),
    "an unknown count of zero": ("plain", chat(1000, 1000, gpu_slices=0), 0.01),
}
SEARCHES = {"web_search_requests": 10}
HOSTED_SHELL = {"type": "shell_call", "environment": {"type": "container_reference"}}
LARGE_SHELL = {"type": "shell", "environment": {"type": "container_auto", "memory_limit": "16g"}}
INCOMPLETE = {
    "searches": ("plain-claude", message(tokens(10, 10, server_tool_use=SEARCHES), ""), 0.0001, {"web_search": 10}),
    "file searches": ("plain", items("file_search_call"), 0.0028, {"file_search": 1}),
    "a model that always searches": ("searcher", chat(1000, 100, "gpt-5-search-api"), 0.00225, {"web_search": 1}),
    "containers": ("gpt-5", items("code_interpreter_call", "code_interpreter_call"), 0.00225, {"code_execution": 1}),
    "a hosted shell": ("gpt-5", items(HOSTED_SHELL), 0.00225, {"code_execution": 1}),
    "a preview's search": (
        "gpt-4.1",
        items("web_search_call", model="gpt-4.1", tools=[{"type": "web_search_preview"}]),
        0.0128,
        {"web_search_preview": 1},
    ),
    "Claude's container": ("sonnet", server_tools("bash_code_execution"), 0.0045, {"code_execution": 1}),
    "an image": ("gpt-5", items("image_generation_call"), 0.00225, {"image_generation": 1}),
    "an unknown tool": ("gpt-5", items("teleport_call"), 0.00225, {"teleport": 1}),
    "Claude's unknown tool": ("sonnet", server_tools("teleport"), 0.0045, {"teleport": 1}),
    "an unknown count": ("plain", chat(1000, 1000, gpu_slices=5), 0.01, {"usage.gpu_slices": 5}),
    "an unknown detail": (
        "gpt-5",
        items(usage=tokens(1000, 100, input_tokens_details={"smell_tokens": 7})),
        0.00225,
        {"usage.input_tokens_details.smell_tokens": 7},
    ),
    "Claude's unknown count": (
        "sonnet",
        server_tools(server_tool_use={"map_requests": 2}),
        0.0045,
        {"usage.server_tool_use.map_requests": 2},
    ),
    "an unknown iteration": (
        "sonnet",
        server_tools(iterations=[tokens(5, 2, type="critic")]),
        0.0045,
        {"usage.iterations.critic": 7},
    ),
    "audio at own text prices": (
        "own-audio",
        chat(1000, 0, prompt_tokens_details={"audio_tokens": 900}),
        0.002,
        {"audio_input": 900},
    ),
    "a premium tier": ("plain", chat(1000, 1000, service_tier="priority"), 0.02, {"service_tier=priority": None}),
    "an unknown tier": ("gpt-4.1", chat(1000, 1000, service_tier="scale"), 0.01, {"service_tier=scale": None}),
    "an unknown region": ("sonnet", message(tokens(1000, 1000, inference_geo="eu"), ""), 0.0198, {"region=eu": None}),
    "an unknown refusal": ("fable", refusal("novel"), 0.2, {"refusal.novel": 1}),
    "tokens": ("unlisted", chat(1000, 100), None, {"input": 1000, "output": 100}),
}


@pytest.mark.parametrize(("model", "reply", "usd"), COMPUTED.values(), ids=list(COMPUTED))
def test_the_cost_is_the_providers_bill(call, model, reply, usd):
    row = call(model, reply)
    lines = row["log_metadata"]["attempts"][0]["cost"]["lines"]
    assert (row["cost_usd"], row["cost_source"], missing(row)) == (pytest.approx(usd), "computed", {})
    assert sum(line["count"] * line["usd_per_1m"] for line in lines) / 1e6 == pytest.approx(usd)


@pytest.mark.parametrize(("model", "reply", "usd", "parts"), INCOMPLETE.values(), ids=list(INCOMPLETE))
def test_a_cost_that_lacks_a_part_names_it(call, model, reply, usd, parts):
    row = call(model, reply)
    assert (row["cost_usd"], missing(row)) == (pytest.approx(usd), parts)
    assert row["cost_source"] == ("unknown" if usd is None else "estimated")


def test_a_streamed_fallback_bills_both_attempts(call):
    iterations = [attempt("fable-5", 100000, 5000), attempt("opus-4-8", 100000, 10000, "fallback_message")]
    events = message_events(tokens(100000, 1), tokens(100000, 10000, iterations=iterations), "claude-fable-5")
    events[5:5] = named_events({"type": "content_block_start", "index": 1, "content_block": handover("cyber")})
    row = call("fable", message(), events)
    assert (row["cost_usd"], row["cost_source"], row["completion_tokens"]) == (2, "computed", 10000)
    declined = [line for line in row["log_metadata"]["attempts"][0]["cost"]["lines"] if "side" in line]
    assert {line["prices"].rpartition("/")[2] for line in declined} == {"claude-fable-5"}


@pytest.mark.parametrize(("category", "usd"), [("cyber", 0), ("bio", 0.2)])
def test_a_streamed_refusal(call, category, usd):
    ending = {"stop_reason": "refusal", "stop_details": {"category": category}}
    events = named_events(
        {"type": "message_start", "message": message(tokens(20000, 0), "", content=[], stop_reason=None)},
        {"type": "message_delta", "delta": ending, "usage": {"output_tokens": 0}},
        {"type": "message_stop"},
    )
    row = call("fable", message(), events)
    assert (row["cost_usd"], row["cost_source"], row["prompt_tokens"]) == (usd, "computed", 20000)


def test_a_region_in_the_first_event_counts_and_the_row_names_its_multiplier(call):
    events = message_events(tokens(1000, 1, inference_geo="us"), {"output_tokens": 1000}, "claude-sonnet-4-6")
    cost = call("sonnet", message(), events)["log_metadata"]["attempts"][0]["cost"]
    assert (cost["usd"], [line["usd_per_1m"] for line in cost["lines"]]) == (0.0198, [3.3, 16.5])
    assert cost["prices"].endswith(", times 1.1 for region us")


def test_a_message_that_is_whole_in_its_first_event_is_not_estimated(call):
    block = {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {}}
    whole = message(tokens(0, 0), "", content=[block], stop_reason="tool_use")
    events = named_events({"type": "message_start", "message": whole}, {"type": "message_stop"})
    row = call("sonnet", whole, events, system="word " * 40000)
    assert (row["cost_usd"], row["cost_source"]) == (0, "computed")


def test_tools_count_when_the_closing_event_leaves_out_the_output(call):
    events = response_events(model="", output=[], usage=tokens(1000, 100))
    events[-1:-1] = named_events({"type": "response.output_item.done", "item": {"type": "file_search_call"}})
    assert call("gpt-5", response(), events)["cost_usd"] == 0.00475


def test_a_tool_that_a_chat_stream_repeats_counts_once(call):
    ran = chunk({"executed_tools": [{"index": 0, "type": "python"}]})
    events = [ran, ran, chunk({}, "stop", usage=chat(1000, 1000)["usage"]), b"data: [DONE]\n\n"]
    assert missing(call("plain", completion(), events)) == {"python": 1}


def test_moonshot_gives_the_lifetime_of_writes_in_a_header(call):
    reply = chat(10000, 0, prompt_tokens_details={"cache_write_tokens": 10000})
    assert call("kimi", reply, headers={"Msh-Usage-Cache-Write-Tokens-1h": "4000"})["cost_usd"] == 0.042


def test_the_requested_tier_counts_only_where_responses_name_none(call):
    assert call("gemini", chat(1000, 1000), service_tier="flex")["cost_usd"] == 0.00175
    assert call("azure", chat(1000, 1000, service_tier="default"), service_tier="priority")["cost_usd"] == 0.01


def test_a_secret_in_the_name_of_a_count_is_masked(call, server):
    secret = server.env["MOCK_KEY"]
    row = call("plain", chat(1, 1, service_tier=secret, **{secret: 1}))
    assert len(missing(row)) == 2
    assert secret[:20] not in str(row["log_metadata"])


def test_the_command_says_what_is_missing_and_how_to_price_it(call, server):
    row = call(*INCOMPLETE["searches"][:2])
    shown = server.run("logs", row["request_id"]).stdout
    assert "10 x web_search. Set web_search_cost_per_1k" in shown


def minute_of_audio():
    with wave.open(file := io.BytesIO(), "wb") as audio:
        audio.setparams((1, 1, 1000, 0, "NONE", ""))
        audio.writeframes(bytes(60_000))
    sound = {"data": base64.b64encode(file.getvalue()).decode(), "format": "wav"}
    return [{"role": "user", "content": [{"type": "input_audio", "input_audio": sound}]}]


def with_tool(tool):
    return {"tools": [tool], "max_tool_calls": 1, "max_output_tokens": 100}


LONG = "x" * 100_000
LONG_CHAT = {"messages": [{"role": "user", "content": LONG}]}
ALL_WRITTEN = {"cache_write_tokens": 100000}
ALL_WRITTEN_1H = {"cache_creation_input_tokens": 100000, "cache_creation": {"ephemeral_1h_input_tokens": 100000}}
# The model, the request, the most expensive response to it, and what that is booked as.
EXPENSIVE = {
    "a workspace's US default": (
        "sonnet",
        LONG_CHAT,
        message(tokens(0, 100, cache_creation_input_tokens=100000, inference_geo="us"), ""),
        0.41415,
    ),
    "12-hour writes": (
        "sol",
        {"input": LONG, "max_output_tokens": 100, "service_tier": "default", "prompt_cache_options": {"ttl": "12h"}},
        items(usage=tokens(100000, 100, input_tokens_details=WRITES_12H)),
        0.501,
    ),
    "an inherited cache lifetime": ("kimi", LONG_CHAT, chat(100000, 100, **ALL_WRITTEN_1H), 0.6015),
    "a deployment's priority default": ("azure", LONG_CHAT, chat(100000, 100, service_tier="priority"), 0.3514),
    "an own tier": (
        "full",
        LONG_CHAT | {"service_tier": "priority"},
        chat(100000, 100, service_tier="priority"),
        1.8024,
    ),
    "an assumed tier": (
        "plain",
        LONG_CHAT | {"service_tier": "priority"},
        chat(100000, 100, service_tier="priority", prompt_tokens_details=ALL_WRITTEN),
        0.5016,
    ),
    "audio by the second": ("voxtral", {"messages": minute_of_audio()}, chat(0, 0, prompt_audio_seconds=60), 0.004),
    "a large container": ("gpt-5", with_tool(LARGE_SHELL), items(HOSTED_SHELL, tools=[LARGE_SHELL]), 0.48225),
    "an image": ("gpt-5", with_tool({"type": "image_generation"}), items("image_generation_call"), 0.25225),
    "an own tool fee": ("costly-tool", with_tool({"type": "teleport"}), items("teleport_call"), 2.00225),
}


@pytest.mark.parametrize(("model", "fields", "reply", "usd"), EXPENSIVE.values(), ids=list(EXPENSIVE))
def test_a_budget_reserves_and_counts_it(call, server, model, fields, reply, usd):
    row = call(model, reply, key=server.new_key(unique("key"), budget_usd=3), **fields)
    assert row["cost_usd"] == pytest.approx(usd)
    assert row["log_metadata"]["budget"]["held_usd"] >= usd
