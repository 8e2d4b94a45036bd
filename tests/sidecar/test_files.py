"""The three files, fact by fact."""

import json
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from hashlib import blake2b

import pytest

from counterfoil.sidecar.settings import read_settings
from tests.support.gateway import ADMIN_KEY, eventually
from tests.support.samples import HELLO
from tests.support.sidecar import MODEL, PAYLOADS, STATS, billed
from tests.support.sinks import files_in

TOOLS = [{"type": "function", "function": {"name": "b\u00e4sh", "parameters": {"z": 1.5, "a": None}}}]


def hash_of(value):
    return blake2b(json.dumps(value, sort_keys=True, separators=(",", ":")).encode(), digest_size=16).hexdigest()


def says(text):
    return {"role": "user", "content": text}


def test_the_directory_and_the_limit_have_their_defaults():
    settings = read_settings({})
    assert (str(settings.directory), settings.max_payload_bytes) == ("/proxy-data", 64 * 2**20)
    assert read_settings({"PROXY_DATA_DIR": ""}).directory is None


def test_it_writes_three_files_and_no_header(sidecar, provider):
    provider.replies(billed(0.1, id=f"echo of {ADMIN_KEY}"), headers={"x-canary": "from-the-provider"})
    body = {"model": MODEL, "messages": [says(f"My key is {ADMIN_KEY}")]}
    assert sidecar.http.post("/api/v1/chat/completions", json=body, headers={"x-canary": "from-the-agent"}).is_success
    assert {path.name for path in sidecar.data_dir.iterdir()} == {STATS, PAYLOADS, "proxy_usage.json"}
    assert not re.search(f"{ADMIN_KEY}|from-the-|authorization".encode(), files_in(sidecar.folder), re.IGNORECASE)
    assert (provider.received[0].headers["authorization"], provider.received[0].json["messages"]) == (
        f"Bearer {ADMIN_KEY}",
        body["messages"],
    )


def test_a_call_has_a_stats_line_a_payload_line_and_a_new_snapshot(start_sidecar, provider):
    sidecar = start_sidecar(MAX_COST_USD="2", EVALUATION_RUN_ID="run-1", INFERENCE_SEED="7", PROVIDER_ORDER="a, b")
    reply = billed(0.25, provider="DeepInfra")
    reply["usage"] |= {
        "prompt_tokens_details": {"cached_tokens": 60},
        "completion_tokens_details": {"reasoning_tokens": 5},
    }
    provider.replies(reply)
    assert sidecar.chat(model="openrouter/auto", tools=TOOLS, logprobs=True, seed=1).json() == reply
    stats, payload = sidecar.last()
    assert re.fullmatch(r"[0-9a-f]{8}-1", stats["seq"])
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z", stats["timestamp"])
    head = {name: stats[name] for name in ("seq", "timestamp")}
    head |= {"endpoint": "chat", "status_code": 200, "generation_id": "chatcmpl-1", "error": None}
    assert stats.pop("latency_ms") >= 0
    assert stats == head | {
        "model": "openrouter/auto",
        "routed_model": MODEL,
        "provider": "deepseek",
        "serving_provider": "DeepInfra",
        "prompt_tokens": 100,
        "completion_tokens": 20,
        "cached_tokens": 60,
        "reasoning_tokens": 5,
        "finish_reason": "stop",
        "cost_usd": 0.25,
        "total_cost_usd": 0.25,
        "budget_remaining_usd": 1.75,
    }
    asked = {"model": "openrouter/auto", "messages": [hash_of(HELLO[0])], "tools": hash_of(TOOLS)}
    added = {"provider": {"allow_fallbacks": True, "zdr": True, "order": ["a", "b"]}, "usage": {"include": True}}
    assert payload == head | {
        "request": asked | added | {"stream": False, "seed": 7},
        "received_request": asked | {"logprobs": True, "seed": 1},
        "blobs": {hash_of(HELLO[0]): HELLO[0], hash_of(TOOLS): TOOLS},
        "response": reply,
    }
    assert provider.received[0].path == "/api/v1/chat/completions"
    assert provider.received[0].json == payload["request"] | {"messages": HELLO, "tools": TOOLS}
    totals = {"total_cost_usd": 0.25, "max_cost_usd": 2, "budget_remaining_usd": 1.75, "requests": 1}
    totals |= {"evaluation_run_id": "run-1", "prompt_tokens": 100, "completion_tokens": 20, "models": [MODEL]}
    assert sidecar.snapshot == sidecar.http.get("/api/v1/usage").json() == totals
    (sidecar.data_dir / "proxy_usage.json").unlink()
    assert (sidecar.stop(), sidecar.snapshot) == (0, totals)


def test_what_the_provider_does_not_report_is_null(sidecar, provider):
    provider.replies({"id": "1", "model": "plain", "choices": [{"message": {}}], "usage": {"cost": 0}})
    sidecar.chat()
    stats, _ = sidecar.last()
    assert [stats[name] for name in ("cached_tokens", "reasoning_tokens", "finish_reason", "serving_provider")] == [
        None
    ] * 4
    assert stats["provider"] == "unknown"


PARTIAL = {"choices": [{"message": {"content": "Half an ans"}, "error": {"message": "x" * 300}}]}


@pytest.mark.parametrize(
    ("status", "body", "returned", "error", "kept"),
    [
        (200, {"error": {"message": "Overloaded"}}, None, "Overloaded", None),
        (200, PARTIAL, None, "x" * 200, None),
        (402, {"error": {"message": "No credit"}}, None, "No credit", None),
        (500, {}, None, "The provider answered with status 500.", None),
        (200, b"<html>" * 1000, 502, "not a JSON object", {"raw_text": ("<html>" * 1000)[:4096]}),
        (503, b"down", 502, "not a JSON object", {"raw_text": "down"}),
        (200, b"[1]", 502, "not a JSON object", {"raw_text": "[1]"}),
        (200, billed("free"), 502, "usage", None),
        (200, billed(-1), 502, "usage", None),
        (302, {}, 502, "not a JSON object", {"raw_text": ""}),
    ],
    ids=lambda value: str(value)[:20],
)
def test_every_failure_has_an_error_and_no_cost(sidecar, provider, status, body, returned, error, kept):
    provider.replies(body, status=status)
    reply = sidecar.chat()
    stats, payload = sidecar.last()
    assert reply.status_code == (returned or status)
    assert list(reply.json()) == ["detail"] if returned else reply.json() == body
    for line in (stats, payload):
        assert (line["status_code"], "returned_status_code" in line) == (status, bool(returned))
        assert (line.get("returned_status_code"), error in line["error"], len(line["error"]) <= 200) == (
            returned,
            True,
            True,
        )
    assert (stats["cost_usd"], payload["response"]) == (0, kept or body)


def test_a_provider_that_drops_the_connection_is_a_502(sidecar, provider):
    provider.script = lambda exchange: exchange.drop()
    assert sidecar.chat().status_code == 502
    stats, payload = sidecar.last()
    assert (stats["status_code"], stats["cost_usd"], payload["response"], "received_request" in payload) == (
        502,
        0,
        None,
        True,
    )


def test_a_refused_request_is_logged_as_the_agent_sent_it(sidecar, provider):
    assert sidecar.chat(model="bad/model", logprobs=True).status_code == 403
    stats, payload = sidecar.last()
    assert payload["request"] == {"model": "bad/model", "messages": [hash_of(HELLO[0])], "logprobs": True}
    assert (payload["response"], "received_request" in payload, provider.received) == (None, False, [])
    assert (stats["status_code"], "returned_status_code" in stats, "restricted" in stats["error"]) == (403, False, True)


def test_embedding_vectors_are_replaced_by_their_size(sidecar, provider):
    reply = {
        "data": [{"embedding": [0.5] * 3}, {"embedding": "AAAAAA=="}],
        "usage": {"prompt_tokens": 2, "cost": 0.001},
    }
    provider.replies(reply)
    assert sidecar.http.post("/api/v1/embeddings", json={"model": "e", "input": "hi", "user": "me"}).json() == reply
    stats, payload = sidecar.last()
    assert payload["response"]["data"] == [{"embedding": {"dims": 3}}, {"embedding": {"base64_chars": 8}}]
    assert provider.received[0].json == {
        "model": "e",
        "input": "hi",
        "provider": {"allow_fallbacks": True, "zdr": True},
    }
    assert (stats["endpoint"], stats["cost_usd"]) == ("embedding", 0.001)


def test_a_blob_is_defined_once_on_the_line_that_is_written_first(sidecar, provider):
    shared, may_end = says("shared by both"), threading.Event()
    provider.script = lambda exchange: ("stop" in exchange.json or may_end.wait(30), exchange.reply(billed(0.01)))
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(sidecar.chat, messages=[shared])
        eventually(lambda: provider.received)
        sidecar.chat(messages=[shared], stop="quick")
        may_end.set()
        slow.result()
    quick, slow = sidecar.lines(PAYLOADS)[-2:]
    assert int(quick["seq"][9:]) == int(slow["seq"][9:]) + 1
    assert (quick["blobs"], slow["blobs"]) == ({hash_of(shared): shared}, {})
    assert json.loads(sidecar.run("logs", "data", slow["seq"], "--json").stdout)["request_body"]["messages"] == [shared]


def test_odd_text_and_numbers_keep_a_line_one_line_of_strict_json(sidecar, provider):
    provider.replies(b'{"id": "a\\u2028b", "choices": [{"logprobs": -Infinity}], "usage": {"cost": 0}}')
    for text in (r"next\u0085line \u2029", r"half \ud83d"):
        body = f'{{"model": "m", "messages": [{{"content": "{text}"}}]}}'
        assert sidecar.http.post("/api/v1/chat/completions", content=body).is_success
        (message,) = json.loads(body)["messages"]
        assert sidecar.last()[1]["blobs"] == {hash_of(message): message}
    assert sidecar.last()[1]["response"]["choices"] == [{"logprobs": "-Infinity"}]


def test_content_stops_at_the_limit_and_lines_go_on(start_sidecar, provider):
    sidecar = start_sidecar(MAX_PAYLOAD_LOG_BYTES="100")
    provider.replies(billed(0.01))
    sidecar.chat(), sidecar.chat(model="")
    whole, cut = sidecar.lines(PAYLOADS)
    assert ("truncated" in whole, whole["response"]) == (False, billed(0.01))
    assert cut.pop("timestamp") and cut.pop("seq") == sidecar.lines(STATS)[1]["seq"]
    rest = {"endpoint": "chat", "generation_id": None, "request": None, "response": None, "truncated": True}
    assert cut == {"status_code": 403, "error": "The request must name a model.", **rest}
    assert "MAX_PAYLOAD_LOG_BYTES" in sidecar.run("logs", "data", "last").stdout


def test_a_damaged_snapshot_or_line_break_costs_no_call_and_no_spend(start_sidecar, provider):
    provider.replies(billed(0.01))
    one = start_sidecar()
    assert all(one.chat().is_success for _ in range(3))
    before = one.snapshot
    one.stop(signal.SIGKILL)
    (one.data_dir / "proxy_usage.json").write_bytes(b"")
    for path in (one.data_dir / STATS, one.data_dir / PAYLOADS):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\xff", 1))
    two = start_sidecar("two", PROXY_DATA_DIR=str(one.data_dir))
    assert (one.snapshot, "is damaged, so the run's spend is taken from" in two.output) == (before, True)
    done = one.run("usage", "data", "--json")
    assert (json.loads(done.stdout)["summary"]["total_cost"], done.stderr) == (0.03, "")


def test_processes_share_the_files_and_survive_each_others_death(start_sidecar, provider, tmp_path):
    provider.replies(billed(0.01))
    one = start_sidecar()
    two = start_sidecar("two", PROXY_DATA_DIR=str(one.data_dir))
    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(lambda n: (one, two)[n % 2].chat(messages=[says(str(n) * 50_000)]).is_success, range(40)))
    one.stop(signal.SIGKILL)
    seqs = [line["seq"] for line in one.lines(STATS)]
    assert (len(set(seqs)), len({seq[:8] for seq in seqs})) == (40, 2)
    assert sorted(seqs) == sorted(line["seq"] for line in one.lines(PAYLOADS))
    assert (one.snapshot["requests"], one.snapshot["total_cost_usd"]) == (40, 0.4)
    for name in (STATS, PAYLOADS):
        with (one.data_dir / name).open("a") as file:
            file.write('{"seq": "torn')
    two.chat(messages=[says("0" * 50_000)])
    assert hash_of(says("0" * 50_000)) in json.loads((one.data_dir / PAYLOADS).read_text().splitlines()[-1])["blobs"]
    done = one.run("usage", "data", "--json", "--by", "session")
    assert (json.loads(done.stdout)["summary"]["total_cost"], json.loads(done.stdout)["total_groups"]) == (0.41, 2)
    assert "line 41 is torn" in done.stderr


def test_the_payload_file_masks_secrets_that_the_provider_and_the_agent_still_get(sidecar, provider):
    token = "ghp_canary7zq4xw9Ab1Cd2Ef3Gh4"
    provider.replies(billed(0.1) | {"choices": [{"message": {"role": "assistant", "content": token}}]})
    assert token in sidecar.chat(messages=[{"role": "user", "content": token}]).text
    assert token.encode() in provider.received[-1].body
    logged = str(sidecar.lines(PAYLOADS))
    assert (token in logged, logged.count("ghp***3Gh4")) == (False, 2)
