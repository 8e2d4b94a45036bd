"""Retries, fallback and the breaker, between two scripted providers."""

import itertools
import json
import random
import signal
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from counterfoil.pricing.cost import FREE, UNKNOWN, Cost, total_cost
from tests.support.budgets import spend_of, unique
from tests.support.flood import flood, on_the_wire
from tests.support.gateway import Gateway, eventually
from tests.support.people import code_of
from tests.support.provider import Provider, event
from tests.support.samples import CHAT, RESPONSES, completion
from tests.support.sizes import size

CONFIG = """
[providers.first]
base_url = "{first}"
[providers.second]
base_url = "{second}"
free = false
[providers.dead]
base_url = "http://127.0.0.1:{dead}/v1"

[models."*"]
providers = ["first", {{ name = "second", model = "there", output_cost_per_1m = 200 }}]
input_cost_per_1m = 0
output_cost_per_1m = 100
[models.alone]
providers = ["first"]
[models.patchy]
providers = [{{ name = "first", input_cost_per_1m = 0, output_cost_per_1m = 100 }}, "second"]
[models.unreachable]
providers = ["dead", "second"]

[timeouts]
silence_seconds = 2
"""
USUAL = {"max_retries": 2, "backoff_seconds": 0.001, "breaker_failures": 0, "breaker_seconds": 60}
ANSWER = completion(
    {"prompt_tokens": 10, "completion_tokens": 1000}, "any"
)  # ten cents at the first, twenty at the second


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with Provider() as first, Provider() as second, socket.socket() as never_listening:
        never_listening.bind(("127.0.0.1", 0))
        config = CONFIG.format(first=first.url, second=second.url, dead=never_listening.getsockname()[1])
        with Gateway(tmp_path_factory.mktemp("failover"), config) as gateway:
            yield SimpleNamespace(gateway=gateway, first=first, second=second)


@pytest.fixture
def world(running):
    tune(running.gateway, **USUAL)
    running.first.replies(ANSWER)
    CHAT.call(running.gateway)  # which closes its breaker
    for provider in (running.first, running.second):
        provider.reset()
        provider.replies(ANSWER)
    return running


def tune(gateway, **settings):
    gateway.http.put("/api/config/server/resilience", json=settings).raise_for_status()


def fails(status, headers=None, text="made-up trouble"):
    return lambda exchange: exchange.reply({"error": {"message": text}}, status, headers)


def in_turn(provider, *scripts):
    """The last goes on for ever."""
    steps = itertools.chain(scripts, itertools.repeat(scripts[-1]))
    provider.script = lambda exchange: next(steps)(exchange)


def answers(exchange):
    exchange.reply(ANSWER)


def asked(world):
    return len(world.first.received), len(world.second.received)


def test_a_passing_failure_is_retried_with_the_same_bytes(world):
    in_turn(world.first, fails(503), fails(529), answers)
    row = world.gateway.row(reply := CHAT.call(world.gateway))

    assert (reply.json(), asked(world)) == (ANSWER, (3, 0))
    assert len({request.body for request in world.first.received}) == 1
    assert (row["status_code"], row["error_message"], row["provider"], row["cost_usd"]) == (200, None, "first", 0.1)
    metadata = row["log_metadata"]
    assert (metadata["retry_count"], metadata["fallback_count"], len(metadata["attempts"])) == (2, 0, 3)
    assert metadata["retry_attempts"][0] == {
        "provider": "first",
        "attempt": 1,
        "total": 3,
        "error_type": "server_error",
        "status_code": 503,
        "error_message": "The provider answered with status 503.",
        "retried": True,
    }


@pytest.mark.parametrize(
    ("script", "tries", "error_type"),
    [
        (fails(500), 3, "server_error"),
        (fails(401), 1, "request_refused"),
        (fails(200), 1, "provider_error"),
        (fails(503, {"x-should-retry": "false"}), 1, "server_error"),
        (fails(429, {"retry-after": "3600"}), 1, "rate_limited"),
        (fails(429, {"retry-after": "Fri, 01 Jan 2100 00:00:00 GMT"}), 1, "rate_limited"),
        (fails(429, {"retry-after": "nan"}), 3, "rate_limited"),
        (lambda exchange: exchange.reply(b"<html>"), 1, "provider_bad_reply"),
        (lambda exchange: exchange.wait_for_hang_up(), 1, "provider_timeout"),
    ],
)
def test_the_next_provider_takes_over_under_its_own_name_for_the_model(world, script, tries, error_type):
    world.first.script = script
    row = world.gateway.row(reply := CHAT.call(world.gateway))

    assert (reply.json(), asked(world), world.second.received[0].json["model"]) == (ANSWER, (tries, 1), "there")
    metadata = row["log_metadata"]
    assert (row["provider"], metadata["fallback_count"], metadata["fallback_providers"]) == ("second", 1, ["first"])
    [given_up] = metadata["fallback_attempts"]
    assert given_up.keys() == {"provider", "provider_type", "status_code", "error_type", "error_message"}
    assert (given_up["error_type"], metadata["retry_count"]) == (error_type, tries - 1)
    assert "made-up trouble" not in json.dumps(row)


def test_a_provider_that_is_down_costs_nothing(world):
    row = world.gateway.row(CHAT.call(world.gateway, model="unreachable"))
    assert (row["status_code"], row["log_metadata"]["fallback_attempts"][0]["error_type"]) == (
        200,
        "provider_unreachable",
    )
    assert [attempt["cost"]["usd"] for attempt in row["log_metadata"]["attempts"][:3]] == [0, 0, 0]


def test_retry_after_is_waited_for_unless_the_client_leaves(world):
    times = []
    world.first.script = lambda exchange: (
        times.append(time.monotonic()) or fails(429, {"retry-after-ms": "200"})(exchange)
    )
    CHAT.call(world.gateway)
    assert times[1] - times[0] >= 0.2

    world.first.script, run = fails(429, {"retry-after": "9"}), unique("run")
    with world.gateway.send_raw(CHAT.path, CHAT.request, {"x-correlation-id": run}):
        eventually(lambda: asked(world)[0] == 4)
    [row] = world.gateway.rows(1, correlation_id=run)
    assert (row["status_code"], row["cost_usd"], asked(world)) == (499, 0, (4, 1))


def test_the_client_gets_the_last_providers_own_error(world):
    world.first.script, world.second.script = fails(500), fails(429, {"retry-after": "120"}, "its own words")
    reply = CHAT.call(world.gateway)
    assert (reply.status_code, reply.headers["retry-after"]) == (429, "120")
    assert reply.json() == {"error": {"message": "its own words"}}
    assert (world.gateway.row(reply)["provider"], world.gateway.row(reply)["cost_usd"]) == ("second", 0)


def test_nothing_is_tried_again_once_the_client_has_a_byte(world):
    def breaks_off(exchange):
        exchange.start_stream()
        exchange.write(event({"id": "c", "choices": [{"index": 0, "delta": {"content": "Hel"}}]}))
        exchange.end_stream()

    world.first.script = breaks_off
    reply = CHAT.call(world.gateway, stream=True)
    assert ("Hel" in reply.text, asked(world), world.gateway.row(reply)["status_code"]) == (True, (1, 0), 502)


def billed_and_failed(exchange):
    exchange.reply(ANSWER | {"error": {"message": "made-up trouble"}})


def test_each_billed_attempt_counts_in_the_row_and_against_the_cap(world):
    gateway, name, world.first.script = world.gateway, unique("capped"), billed_and_failed
    key = gateway.new_key(name, budget_usd=0.4)

    row = gateway.row(reply := CHAT.call(gateway, key, max_tokens=1000))
    assert (row["cost_usd"], row["completion_tokens"], reply.headers["x-budget-remaining-usd"]) == (0.3, 2000, "0.10")
    assert [attempt["cost"]["usd"] for attempt in row["log_metadata"]["attempts"]] == [0.1, 0.2]

    refused = CHAT.call(gateway, key, max_tokens=1000)
    assert (code_of(refused), gateway.row(refused)["cost_usd"], asked(world)) == ((429, "budget_exceeded"), 0.1, (2, 1))
    spend = spend_of(gateway, name, 2)
    assert (spend["total_spend_usd"], spend["held_usd"]) == (0.4, 0)


def test_under_a_cap_a_fallback_with_no_price_is_passed_over(world):
    world.first.script, key = fails(503), world.gateway.new_key(unique("capped"), budget_usd=1)
    reply = CHAT.call(world.gateway, key, model="patchy", max_tokens=1000)
    assert (reply.status_code, reply.json()["error"]["message"], asked(world)) == (503, "made-up trouble", (3, 0))
    assert CHAT.call(world.gateway, model="patchy").status_code == 200


def test_a_crash_in_a_later_attempt_keeps_what_the_earlier_one_cost(start, provider):
    in_turn(provider, billed_and_failed, lambda exchange: exchange.wait_for_hang_up())
    gateway = start(CONFIG.format(first=provider.url, second=provider.url, dead=provider.server_port))
    with gateway.send_raw(CHAT.path, CHAT.request | {"max_tokens": 500}):
        eventually(lambda: len(provider.received) == 2)
        gateway.stop(signal.SIGKILL)
    [row] = gateway.start().rows(1, log_type="endpoint")
    assert (row["outcome"], row["provider"], row["cost_source"], row["cost_usd"]) == (
        "interrupted",
        "second",
        "estimated",
        0.2,  # the open attempt counts at its limit
    )


def test_a_breaker_rests_a_provider_then_lets_one_call_find_out(world):
    gateway, world.first.script = world.gateway, fails(500)
    tune(gateway, breaker_failures=4, breaker_seconds=3600)
    *_, spared = (CHAT.call(gateway) for _ in range(3))
    assert asked(world) == (4, 3)
    assert gateway.row(spared)["log_metadata"]["fallback_attempts"][0]["error_type"] == "circuit_open"

    tune(gateway, breaker_seconds=0)
    assert (CHAT.call(gateway, model="alone").status_code, asked(world)) == (500, (5, 3))  # there is no other to ask
    world.first.replies(ANSWER)
    tune(gateway, breaker_seconds=3600)
    assert [gateway.row(CHAT.call(gateway))["provider"] for _ in range(2)] == ["first", "first"]


def test_a_connection_that_breaks_after_a_whole_stream_does_not_open_the_breaker(world):
    def drops_at_the_end(exchange):
        exchange.start_stream()
        exchange.write(event({"choices": [{"index": 0, "delta": {"content": "Hi"}}]}) + b"data: [DONE]\n\n")
        exchange.drop()

    tune(world.gateway, breaker_failures=1)
    world.first.script = drops_at_the_end
    rows = [world.gateway.row(CHAT.call(world.gateway, stream=True)) for _ in range(2)]
    assert [(row["provider"], row["outcome"]) for row in rows] == [("first", "success")] * 2


def test_waiting_for_budget_is_not_taken_for_a_silent_provider(world):
    def outlasts_the_silence_limit(exchange):
        exchange.start_stream()
        for _ in range(10):
            exchange.write(b": working\n\n")
            time.sleep(0.3)
        exchange.write(event({"choices": [], "usage": {"prompt_tokens": 1, "completion_tokens": 1}}))
        exchange.write(b"data: [DONE]\n\n")
        exchange.end_stream()

    tune(world.gateway, max_retries=0)
    key = world.gateway.new_key(unique("waits"), budget_usd=0.1)
    in_turn(world.first, outlasts_the_silence_limit, answers)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(CHAT.call, world.gateway, key, model="patchy", max_tokens=1000, stream=True)
        eventually(lambda: world.first.received)
        assert CHAT.call(world.gateway, key, model="patchy", max_tokens=500).status_code == 200


def test_a_stored_response_is_continued_only_where_it_is_kept(world):
    world.first.script, world.second.script = fails(400), RESPONSES.script
    stored = RESPONSES.call(world.gateway).json()["id"]
    assert RESPONSES.call(world.gateway, previous_response_id=stored).is_success
    assert asked(world) == (1, 2)


def test_a_call_never_goes_to_a_second_company_that_only_the_environment_names(start, provider):
    provider.script = fails(400)
    env = {
        f"{name}_{part}": value
        for name in ("OPENAI", "OPENROUTER")
        for part, value in [("API_KEY", "made-up-key"), ("BASE_URL", provider.url)]
    }
    assert (CHAT.call(start("", env=env)).status_code, len(provider.received)) == (400, 1)


def test_with_the_first_provider_failing_half_its_calls_all_succeed_and_the_rows_add_up(world):
    gateway, dice, lock, answered = world.gateway, random.Random(9), threading.Lock(), Counter()
    tune(gateway, max_retries=1, breaker_failures=12)

    def half_the_time(exchange):
        with lock:
            answered[is_up := dice.random() < 0.5] += 1
        (answers if is_up else fails(503))(exchange)

    world.first.script, model, count = half_the_time, unique("model"), size(200, full=1000)
    calls = [on_the_wire(gateway, CHAT.path, CHAT.request | {"model": model})] * (count // 8)
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda _: flood(gateway, calls), range(8))) == [[200] * len(calls)] * 8

    gateway.rows(count, model=model)
    pages = (gateway.http.get("/api/logs", params={"model": model, "page_size": 200, "page": n}) for n in range(1, 6))
    rows, at_second = [row for page in pages for row in page.json()["items"]], asked(world)[1]
    assert Counter(row["provider"] for row in rows) == {"first": answered[True], "second": at_second}
    assert sum(len(row["log_metadata"]["attempts"]) for row in rows) == sum(asked(world))
    assert sum(row["log_metadata"]["fallback_count"] for row in rows) == at_second > count / 10
    summary = gateway.http.get("/api/logs/usage-stats", params={"model": model}).json()["summary"]
    assert (summary["total_requests"], summary["total_output_tokens"]) == (count, 1000 * count)
    assert summary["total_cost"] == (answered[True] + 2 * at_second) / 10


KNOWN = st.builds(
    Cost, st.integers(0, 10**15), st.sampled_from(["reported", "computed", "estimated"]), st.just("config")
)


@given(st.lists(KNOWN | st.sampled_from([FREE, UNKNOWN]), max_size=5))
def test_a_total_loses_no_known_cost_and_never_passes_an_unknown_one_off_as_exact(costs):
    total = total_cost(costs)
    assert (total.amount or 0) == sum(cost.amount or 0 for cost in costs)
    assert (total.source in ("unknown", "estimated")) == any(cost.source in ("unknown", "estimated") for cost in costs)
    assert (total.amount is None) == (UNKNOWN in costs and set(costs) <= {FREE, UNKNOWN})
