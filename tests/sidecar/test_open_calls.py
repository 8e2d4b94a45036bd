"""Stopping or killing the sidecar gives the run no money back."""

import json
import signal

import pytest

from tests.support.gateway import ADMIN_KEY, eventually
from tests.support.samples import HELLO, completion
from tests.support.sidecar import PAYLOADS, STATS

HEADERS = {"authorization": f"Bearer {ADMIN_KEY}"}
SIXTY_CENTS = {"model": "openai/gpt-5", "messages": HELLO, "max_completion_tokens": 60_000}  # at $10 a million


def hang(sidecar, provider, **fields):
    """Return the connection of a call that has reached a provider which never answers."""
    before = len(provider.received)
    provider.script = lambda exchange: exchange.wait_for_hang_up()
    connection = sidecar.send_raw("/api/v1/chat/completions", SIXTY_CENTS | fields, HEADERS)
    eventually(lambda: len(provider.received) > before)
    return connection


def answer_cheaply(provider):
    provider.replies(completion({"prompt_tokens": 10, "completion_tokens": 100, "cost": 0.001}, "openai/gpt-5"))


def test_the_limits_on_output_reach_the_provider(start_sidecar, provider):
    answer_cheaply(provider)
    limits = {"max_completion_tokens": 100, "reasoning_effort": "low", "verbosity": "low"}
    assert start_sidecar(MAX_COST_USD="1").chat(model="openai/gpt-5", **limits).is_success
    assert provider.received[0].json.items() >= limits.items()


def kill(sidecar):
    sidecar.stop(signal.SIGKILL)


def stop_at_once(sidecar):
    sidecar.process.send_signal(signal.SIGINT)
    sidecar.stop(signal.SIGTERM)  # a second signal ends the wait for open calls


@pytest.mark.parametrize("stop", [kill, stop_at_once])
def test_an_open_call_counts_at_its_maximum_after_a_restart(start_sidecar, provider, stop):
    sidecar = start_sidecar(MAX_COST_USD="1", EVALUATION_RUN_ID="a")
    with hang(sidecar, provider):
        stop(sidecar)
    spent = sidecar.start().snapshot["total_cost_usd"]
    assert 0.6 <= spent < 0.61
    summary = json.loads(sidecar.run("usage", "data", "--json").stdout)["summary"]
    assert summary["total_cost"] == pytest.approx(spent)
    assert json.loads(sidecar.run("logs", "data", "--json").stdout)[0]["cost_source"] == "estimated"

    answer_cheaply(provider)
    assert sidecar.chat(model="openai/gpt-5", max_tokens=100).is_success
    with hang(sidecar, provider):
        stop(sidecar)
    assert 39_000 < provider.received[-1].json["max_completion_tokens"] < 40_000
    assert 0.999 < sidecar.start().snapshot["total_cost_usd"] <= 1
    assert len(sidecar.lines(STATS)) == 3
    assert (sidecar.chat(model="openai/gpt-5").status_code, len(provider.received)) == (429, 3)


def test_a_limit_that_the_cap_has_lowered_is_in_the_payload_file(start_sidecar, provider):
    answer_cheaply(provider)
    sidecar = start_sidecar(MAX_COST_USD="0.5")
    assert sidecar.chat(model="openai/gpt-5").is_success
    [payload] = sidecar.lines(PAYLOADS)
    assert 49_000 < payload["request"]["max_tokens"] == provider.received[0].json["max_tokens"] < 50_000


def test_a_response_that_breaks_off_after_its_headers_counts_too(start_sidecar, provider):
    sidecar = start_sidecar(MAX_COST_USD="1")
    provider.script = lambda exchange: (exchange.start_response(200, {"content-length": 99}), exchange.drop())
    assert sidecar.chat(**SIXTY_CENTS).status_code == 502
    assert 0.6 <= sidecar.snapshot["total_cost_usd"] < 0.61


def test_an_open_call_to_a_model_with_no_price_counts_at_a_high_one(start_sidecar, provider):
    sidecar = start_sidecar(MAX_COST_USD="1")
    with hang(sidecar, provider, model="no/price", max_completion_tokens=8000):
        sidecar.stop(signal.SIGKILL)
    assert 0.6 <= sidecar.start().snapshot["total_cost_usd"] < 0.65


def test_a_process_counts_only_the_open_calls_of_dead_processes_of_its_own_run(start_sidecar, provider):
    one = start_sidecar(EVALUATION_RUN_ID="a")
    shared = {"PROXY_DATA_DIR": str(one.data_dir)}
    with hang(one, provider):
        two = start_sidecar("two", EVALUATION_RUN_ID="a", **shared)
        assert two.http.get("/api/v1/usage").json()["total_cost_usd"] == 0
        one.stop(signal.SIGKILL)
    other = start_sidecar("other", EVALUATION_RUN_ID="b", **shared)
    assert other.http.get("/api/v1/usage").json()["total_cost_usd"] == 0
    answer_cheaply(provider)
    two.chat(), two.chat()
    assert 0.602 <= two.http.get("/api/v1/usage").json()["total_cost_usd"] < 0.61
