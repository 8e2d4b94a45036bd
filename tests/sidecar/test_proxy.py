"""Routes, policy, budget and start-up."""

import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from hashlib import sha256

import openai
import pytest

from counterfoil.core.errors import ConfigError
from counterfoil.sidecar.settings import read_settings, rewrite_request
from tests.support.gateway import ADMIN_KEY, eventually
from tests.support.samples import HELLO, completion
from tests.support.sidecar import MODEL, STATS, Sidecar, billed


def test_other_routes_are_refused(sidecar):
    assert sidecar.http.get("/healthz").text == "ok"
    for method, path in [
        ("GET", "/api/v1/models"),
        ("POST", "/v1/chat/completions"),
        ("GET", "/api/v1/chat/completions"),
    ]:
        reply = sidecar.http.request(method, path)
        assert (reply.status_code, list(reply.json())) == (403, ["detail"])


@pytest.mark.parametrize(
    ("authorization", "body", "status"),
    [
        ("", '{"model": "bad/model"}', 401),
        ("Basic x", '{"temperature": NaN}', 403),
        ("Basic x", '{"model": "Bad/Model:nitro"}', 403),
        ("Basic x", '{"model": "m", "models": ["worse/model"]}', 403),
        ("Basic x", '{"model": "m", "temperature": NaN}', 400),
        ("Basic x", '{"model": "m", "temperature": 1e999}', 400),
        ("Basic x", "not json", 400),
        ("Basic x", "[" * 100_000, 400),
        ("Basic x", '{"model": "m"}', 401),
    ],
    ids=lambda value: str(value)[:40],
)
def test_checks_come_in_order(sidecar, provider, authorization, body, status):
    reply = sidecar.http.post("/api/v1/chat/completions", content=body, headers={"authorization": authorization})
    assert (reply.status_code, sidecar.last()[0]["status_code"], provider.received) == (status, status, [])


def test_an_agent_that_asks_for_a_stream_gets_a_valid_one(sidecar, provider):
    call = {"id": "call_1", "type": "function", "function": {"name": "bash", "arguments": '{"cmd": "ls"}'}}
    reply = billed(0.01)
    reply["choices"][0] |= {
        "finish_reason": "tool_calls",
        "message": {"role": "assistant", "content": "Hm", "tool_calls": [call]},
    }
    provider.replies(reply)
    chat = openai.OpenAI(base_url=f"{sidecar.url}/api/v1", api_key=ADMIN_KEY).chat.completions
    with chat.stream(model=MODEL, messages=HELLO, stream_options={"include_usage": True}) as stream:
        whole = stream.get_final_completion()
    (choice,) = whole.choices
    assert (choice.message.content, choice.finish_reason, whole.usage.prompt_tokens) == ("Hm", "tool_calls", 100)
    assert choice.message.tool_calls[0].function.arguments == call["function"]["arguments"]
    assert all(chunk.choices for chunk in chat.create(model=MODEL, messages=HELLO, stream=True))
    assert provider.received[0].json["stream"] is False
    provider.replies({"error": {"message": "Overloaded"}})
    with pytest.raises(openai.APIError, match="Overloaded"):
        list(chat.create(model=MODEL, messages=HELLO, stream=True))


def test_the_call_that_crosses_the_cap_is_billed_and_the_spend_survives_a_restart(start_sidecar, provider):
    sidecar = start_sidecar(MAX_COST_USD="0.3", EVALUATION_RUN_ID="a")
    provider.replies(billed(0.1))
    assert [sidecar.chat().status_code for _ in range(4)] == [200, 200, 200, 429]
    stats, payload = sidecar.last()
    assert [stats[name] for name in ("status_code", "returned_status_code", "cost_usd", "budget_remaining_usd")] == [
        200,
        429,
        0.1,
        -0.1,
    ]
    assert (payload["response"], payload["returned_status_code"]) == (billed(0.1), 429)
    sidecar.stop(9)
    sidecar.start()
    assert (sidecar.chat().status_code, len(provider.received), sidecar.snapshot["total_cost_usd"]) == (429, 4, 0.4)
    assert (sidecar.last()[0]["status_code"], sidecar.last()[0]["seq"][9:]) == (429, "1")
    assert sidecar.last()[0]["seq"] != sidecar.lines(STATS)[0]["seq"]
    sidecar.stop()
    sidecar.env["EVALUATION_RUN_ID"] = "b"
    assert sidecar.start().chat().is_success
    sidecar.stop()
    sidecar.env["EVALUATION_RUN_ID"] = "a"
    assert sidecar.start().chat().status_code == 429


@pytest.mark.parametrize("model", [MODEL, "no/price"])
def test_parallel_calls_cannot_all_slip_under_the_cap(start_sidecar, provider, model):
    sidecar = start_sidecar(MAX_COST_USD="1")
    provider.script = lambda exchange: (time.sleep(0.1), exchange.reply(billed(0.3)))
    with ThreadPoolExecutor(20) as pool:
        statuses = sorted(pool.map(lambda _: sidecar.chat(model=model).status_code, range(20)))
    assert (statuses, len(provider.received), sidecar.snapshot["total_cost_usd"]) == ([200] * 3 + [429] * 17, 4, 1.2)


def test_a_free_answer_opens_no_gap_and_a_call_that_waits_goes_with_its_agent(start_sidecar, provider):
    sidecar, may_end = start_sidecar(MAX_COST_USD="1"), threading.Event()
    provider.replies(billed(0))
    sidecar.chat(model="no/price")
    provider.script = lambda exchange: (may_end.wait(30), exchange.reply(billed(0.6)))
    headers = {"authorization": f"Bearer {ADMIN_KEY}"}
    with sidecar.send_raw("/api/v1/chat/completions", {"model": "no/price"}, headers):
        eventually(lambda: len(provider.received) == 2)
        with sidecar.send_raw("/api/v1/chat/completions", {"model": "no/price"}, headers):
            sidecar.http.get("/healthz")
        eventually(lambda: '"status_code":499' in (sidecar.data_dir / STATS).read_text())
        may_end.set()
    eventually(lambda: sidecar.snapshot["total_cost_usd"] == 0.6)
    assert len(provider.received) == 2


def test_a_placeholder_key_is_no_secret_and_a_useless_reply_is_still_billed(sidecar, provider):
    provider.replies(billed(0.5, id="anything") | {"usage": {"prompt_tokens": "100", "cost": 0.5}})
    reply = sidecar.http.post(
        "/api/v1/chat/completions", json={"model": MODEL}, headers={"authorization": "Bearer anything"}
    )
    assert (reply.status_code, sidecar.last()[0]["cost_usd"], sidecar.last()[0]["generation_id"]) == (
        502,
        0.5,
        "anything",
    )


def test_a_call_that_the_agent_gave_up_on_is_still_billed(sidecar, provider):
    provider.script = lambda exchange: (time.sleep(0.4), exchange.reply(billed(0.125)))
    headers = {"authorization": f"Bearer {ADMIN_KEY}"}
    with sidecar.send_raw("/api/v1/chat/completions", {"model": MODEL}, headers):
        eventually(lambda: provider.received)
    eventually(lambda: '"cost_usd":0.125' in (sidecar.data_dir / STATS).read_text())


def test_another_provider_is_priced_and_gets_no_fields_of_openrouters(start_sidecar, provider):
    key_hash = sha256(ADMIN_KEY.encode()).hexdigest().upper()
    sidecar = start_sidecar(
        UPSTREAM_BASE_URL=provider.url, OPENROUTER_EXPECTED_API_KEY_SHA256=key_hash, MAX_COST_USD="5"
    )
    provider.replies(completion())
    sidecar.chat(model="gpt-4o-mini")
    assert (provider.received[0].path, sidecar.last()[0]["cost_usd"]) == ("/v1/chat/completions", 0.000027)
    assert provider.received[0].json == {"model": "gpt-4o-mini", "messages": HELLO, "stream": False}
    provider.replies(completion(model="homemade"))
    sidecar.chat(model="homemade")
    assert sidecar.last()[0]["cost_usd"] == 0.003  # at the prices of a dear model, so that the cap still bites
    other_key = sidecar.http.post("/api/v1/embeddings", json={"model": "m"}, headers={"authorization": "Bearer other"})
    assert other_key.status_code == 403


@pytest.mark.parametrize(
    ("env", "sends"),
    [
        ({}, True),
        ({"UPSTREAM_BASE_URL": "https://openrouter.ai/api/v1/"}, True),
        ({"UPSTREAM_BASE_URL": "https://api.groq.com/openai/v1"}, False),
        ({"UPSTREAM_BASE_URL": "http://h/v1", "SEND_OPENROUTER_FIELDS": "true"}, True),
        ({"UPSTREAM_BASE_URL": "http://h/v1", "PROVIDER_ORDER": "a"}, True),
        ({"UPSTREAM_BASE_URL": "http://h", "SEND_OPENROUTER_FIELDS": "0"}, False),
    ],
    ids=str,
)
def test_openrouters_fields_go_to_others_only_on_request(env, sends):
    sent = rewrite_request(read_settings(env).policy, {"provider": {"zdr": False}, "seed": 3}, is_chat=True)
    assert ("usage" in sent, sent.get("provider", {}).get("zdr", False), sent["seed"]) == (sends, sends, 3)


@pytest.mark.parametrize(
    "setting",
    [
        *(f"MAX_COST_USD={value}" for value in ("abc", "-1", "nan", "inf")),
        *("MAX_PAYLOAD_LOG_BYTES=64MB", "PROVIDER_ALLOW_FALLBACKS=maybe", "UPSTREAM_BASE_URL=openrouter.ai"),
        *("OPENROUTER_MANAGEMENT_KEY=sk-or-1", "OPENROUTER_WORKSPACE_ID=1", "OPENROUTER_EXPECTED_API_KEY_SHA256=abc"),
    ],
)
def test_a_bad_variable_is_named(setting):
    name, value = setting.split("=")
    with pytest.raises(ConfigError, match=f"^{name}: "):
        read_settings({name: value})


@pytest.mark.parametrize(("text", "seed"), [("0", 0), ("2147483647", 2**31 - 1), ("2147483648", None), ("x", None)])
def test_a_seed_out_of_range_is_unset_with_a_warning(text, seed):
    settings = read_settings({"INFERENCE_SEED": text})
    assert (settings.policy.seed, len(settings.warnings)) == (seed, seed is None)


def test_what_stops_the_start_is_one_line(provider, tmp_path):
    (tmp_path / "proxy_usage.json").write_text("{")
    problems = {"MAX_COST_USD": "abc"}, {"PROXY_DATA_DIR": "/dev/null/x"}, {"PROXY_DATA_DIR": str(tmp_path)}
    for env, reason in zip(problems, ["US dollars", "Not a directory", "damaged"], strict=True):
        done = Sidecar(tmp_path, provider).run("sidecar", "--port", "0", env=env)
        assert (done.returncode, done.stderr.count("\n"), reason in done.stderr, next(iter(env)) in done.stderr) == (
            1,
            1,
            True,
            True,
        )


def test_calls_are_refused_while_the_files_cannot_be_written(start_sidecar, provider):
    sidecar = start_sidecar()
    provider.replies(billed(0.1))
    sidecar.data_dir.rename(sidecar.folder / "away")
    assert (sidecar.chat().status_code, provider.received) == (503, [])
    (sidecar.folder / "away").rename(sidecar.data_dir)
    assert (sidecar.chat().status_code, json.loads(sidecar.run("logs", "data", "--json").stdout)[0]["cost_usd"]) == (
        200,
        0.1,
    )
