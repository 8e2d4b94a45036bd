import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from decimal import Decimal

import anthropic
import httpx2
import openai
import pytest

from tests.support.budgets import MODELS, at_once, dime, spend_of, statuses, unique, uses_its_limit
from tests.support.gateway import eventually
from tests.support.people import add_member, bearer, code_of
from tests.support.postgres import Postgres
from tests.support.samples import CHAT, HELLO, MESSAGES, RESPONSES, chunk, completion, message, response
from tests.support.sizes import size


def slowly(exchange):
    time.sleep(0.2)
    uses_its_limit(exchange)


def test_ten_of_fifty_calls_at_once_fit_a_dollar(priced, provider):
    provider.script = slowly
    key = priced.new_key("fifty", budget_usd=1)
    replies = at_once(50, lambda: dime(priced, key))
    assert Counter(reply.status_code for reply in replies) == {200: 10, 429: 40}
    assert len(provider.received) == 10
    spend = spend_of(priced, "fifty", 10)
    assert (spend["period_spend_usd"], spend["remaining_usd"], spend["held_usd"]) == (1, 0, 0)


def test_one_of_eight_first_calls_fits_a_new_run(priced, provider):
    provider.script = slowly
    key = priced.new_key(unique("key"), run_budget_usd=0.1)
    assert sorted(reply.status_code for reply in at_once(8, lambda: dime(priced, key, "new"))) == [200] + [429] * 7
    assert len(provider.received) == 1


def test_many_mixed_endings_leave_no_hold_and_the_sum_of_their_rows(priced, provider):
    def script(exchange):
        match exchange.json["user"]:
            case "success":
                uses_its_limit(exchange)
            case "error":
                exchange.reply({"error": {"message": "no"}}, status=500)
            case "drop":
                exchange.drop()
            case "abort":
                exchange.start_stream()
                exchange.write(chunk({"content": "Hi"}))
                exchange.wait_for_hang_up(0.5)

    def call(ending):
        if ending != "abort":
            return dime(priced, key, user=ending)
        request = CHAT.request | {"model": "dime", "max_tokens": 1000, "stream": True, "user": ending}
        with priced.send_raw(CHAT.path, request, {"x-api-key": key}) as connection:
            return connection.recv(1)

    provider.script = script
    key, count = priced.new_key("mixed", budget_usd=1000), size(200, full=1000)
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(call, random.Random(3).choices(["success", "error", "drop", "abort"], k=count)))
    spend = spend_of(priced, "mixed", count)
    pages = [priced.http.get(f"/api/logs?api_key=mixed&page_size=200&page={page}").json() for page in range(1, 6)]
    rows = [row for page in pages for row in page["items"]]
    assert {row["status_code"] for row in rows} == {200, 499, 500, 502}
    assert (len(rows), spend["held_usd"]) == (count, 0)
    total = sum(Decimal(str(row["cost_usd"])) for row in rows)
    assert Decimal(str(spend["total_spend_usd"])) == total > count / 50
    provider.script = uses_its_limit
    assert Decimal(dime(priced, key).headers["x-budget-remaining-usd"]) == 1000 - total - Decimal("0.1")


def test_a_model_with_no_price_is_refused_under_a_cap_only(priced, provider):
    provider.replies(completion(model="nameless"))
    assert priced.row(CHAT.call(priced, model="nameless"))["cost_source"] == "unknown"
    refusal = CHAT.call(priced, priced.new_key(unique("key"), budget_usd=1), model="nameless")
    assert code_of(refusal) == (403, "model_not_priced")
    assert "input_cost_per_1m" in refusal.text
    assert len(provider.received) == 1


def test_a_provider_that_reports_cost_needs_no_price(start, provider):
    gateway = start(f'[providers.mock]\nbase_url = "{provider.url}"\nreports_cost = true')
    provider.replies(completion({"prompt_tokens": 1, "completion_tokens": 2000, "cost": 0.1}, "nameless"))
    key = gateway.new_key("reported", budget_usd=1)
    replies = at_once(20, lambda: CHAT.call(gateway, key, model="nameless", max_tokens=2000))
    assert Counter(reply.status_code for reply in replies) == {200: 10, 429: 10}


def test_a_call_that_can_cost_nothing_always_fits(priced, provider):
    key = priced.new_key(unique("key"), budget_usd=0)
    provider.replies(completion(model="gratis"))
    assert dime(priced, key, model="gratis").status_code == 200
    provider.replies({"input_tokens": 5})
    assert priced.http.post("/v1/messages/count_tokens", json=MESSAGES.request, headers=bearer(key)).is_success
    assert dime(priced, key).status_code == 429


def test_a_call_waits_for_a_hold_that_settles_for_less(priced, provider):
    def briefly(exchange):
        time.sleep(0.1)
        exchange.reply(completion({"prompt_tokens": 10, "completion_tokens": 10}, "dime"))

    provider.script = briefly
    key = priced.new_key(unique("key"), budget_usd=0.15)
    assert [reply.status_code for reply in at_once(4, lambda: dime(priced, key))] == [200] * 4
    assert [request.json["max_tokens"] for request in provider.received] == [1000] * 4


def test_after_the_wait_a_call_gets_what_is_not_held(start, provider):
    def script(exchange):
        if exchange.json["max_tokens"] == 10_000:
            release.wait(30)
        uses_its_limit(exchange)

    gateway, release = start(extra=MODELS + "[timeouts]\nbudget_wait_seconds = 0.1"), threading.Event()
    provider.script = script
    key = gateway.new_key("patient", budget_usd=1.5)
    with ThreadPoolExecutor() as pool:
        first = pool.submit(dime, gateway, key, max_tokens=10_000)
        eventually(lambda: provider.received)
        assert spend_of(gateway, "patient", 0)["held_usd"] == 1
        assert dime(gateway, key, max_tokens=9000).headers["x-budget-clamped-max-tokens"] == "5000"
        release.set()
    assert first.result().headers["x-budget-remaining-usd"] == "0.00"


@pytest.mark.parametrize("sdk", ["openai", "anthropic"])
def test_the_sdks_retry_a_call_that_only_a_reservation_keeps_out(start, provider, sdk):
    def script(exchange):
        release.wait(30)
        exchange.reply(message(model="dime") if "messages" in exchange.path else completion(model="dime"))

    def note_answer(answer):
        answers.append(answer)
        release.set()

    gateway, release, answers = start(extra=MODELS + "[timeouts]\nbudget_wait_seconds = 0.1"), threading.Event(), []
    provider.script, key = script, gateway.new_key("patient", budget_usd=0.15)
    options = {"api_key": key, "http_client": httpx2.Client(event_hooks={"response": [note_answer]}, trust_env=False)}
    if sdk == "openai":
        create = openai.OpenAI(base_url=f"{gateway.url}/v1", **options).chat.completions.create
    else:
        create = anthropic.Anthropic(base_url=gateway.url, **options).messages.create
    with ThreadPoolExecutor() as pool:
        pool.submit(dime, gateway, key)
        eventually(lambda: provider.received)
        assert create(model="dime", max_tokens=1000, messages=HELLO).model == "dime"
    assert [answer.status_code for answer in answers] == [503, 200]
    assert provider.received[1].json["max_tokens"] == 1000  # and not the 500 that were free
    row = gateway.row(answers[0])
    assert row["log_metadata"]["error_code"] == "budget_reserved"
    assert "$0.00 is spent, and $0.10 is reserved" in row["error_message"]


@pytest.mark.parametrize(
    ("sample", "asked", "field", "reply", "limit"),
    [
        (CHAT, {"max_completion_tokens": 64_000}, "max_completion_tokens", completion(model="dime"), 5000),
        (CHAT, {}, "max_tokens", completion(model="dime"), 2500),
        (MESSAGES, {"max_tokens": 64_000}, "max_tokens", message(model="dime"), 5000),
        (RESPONSES, {}, "max_output_tokens", response(model="dime"), 2500),
    ],
)
def test_an_output_limit_is_lowered_to_what_the_budget_buys(priced, provider, sample, asked, field, reply, limit):
    provider.replies(reply)
    answer = sample.call(priced, priced.new_key(unique("key"), budget_usd=0.5), model="dime", **asked)
    assert provider.received[0].json == sample.request | {"model": "dime", field: limit}
    assert answer.headers["x-budget-clamped-max-tokens"] == str(limit)
    assert answer.headers["x-budget-remaining-usd"] == "0.498"
    assert priced.row(answer)["log_metadata"]["budget"] == {"held_usd": limit / 10_000, "clamped_max_tokens": limit}


def test_several_answers_share_the_budget(priced, provider):
    provider.replies(completion(model="dime"))
    dime(priced, priced.new_key(unique("key"), budget_usd=0.2), n=4)
    assert provider.received[0].json["max_tokens"] == 500


def test_an_agent_that_asks_for_64000_tokens_uses_most_of_a_dollar(priced, provider):
    def script(exchange):
        usage = {"input_tokens": len(exchange.body) // 4, "output_tokens": min(800, exchange.json["max_tokens"])}
        exchange.reply(message(usage, "claude-sonnet-4-5"))

    provider.script = script
    key, turns = priced.new_key("agent", budget_usd=1), [{"role": "user", "content": "rule " * 12_000}]
    request = {
        "model": "claude-sonnet-4-5",
        "max_tokens": 64_000,
        "thinking": {"type": "enabled", "budget_tokens": 31_999},
    }
    while (reply := MESSAGES.call(priced, key, messages=turns, **request)).is_success:
        turns.append({"role": "user", "content": f"{len(turns)} " + "result " * 400})
    assert reply.status_code == 429
    assert 0.8 < spend_of(priced, "agent", len(provider.received))["total_spend_usd"] <= 1
    assert all(1024 <= sent.json["thinking"]["budget_tokens"] < sent.json["max_tokens"] for sent in provider.received)


def test_too_little_for_a_useful_answer_is_refused(priced, provider):
    refusal = dime(priced, priced.new_key(unique("key"), budget_usd=0.001))
    assert code_of(refusal) == (429, "budget_exceeded")
    assert "it needs $0.0256" in refusal.text
    assert not provider.received


def test_a_soft_budget_admits_until_it_is_reached(priced, provider):
    key = priced.new_key(unique("key"), budget_usd=0.15, budget_mode="soft")
    replies = [dime(priced, key) for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert [request.json["max_tokens"] for request in provider.received] == [1000, 1000]
    assert priced.row(replies[1])["log_metadata"]["budget"]["overshoot_usd"] == 0.05


def test_what_no_hold_could_foresee_is_recorded_as_an_overshoot(priced, provider):
    provider.replies(completion({"prompt_tokens": 1, "completion_tokens": 1, "cost": 1.25}, "dime"))
    key = priced.new_key(unique("key"), budget_usd=1)
    assert priced.row(dime(priced, key))["log_metadata"]["budget"] == {"held_usd": 0.1, "overshoot_usd": 0.25}
    assert dime(priced, key).status_code == 429


def test_an_estimate_of_long_tokens_stays_within_the_output_limit(priced, provider):
    provider.replies(completion(None, "dime", text="internationalization " * 500))
    key = priced.new_key(unique("key"), budget_usd=0.35)
    rows = [priced.row(dime(priced, key, n=answers)) for answers in (1, 2, 1)]  # the last has its limit lowered
    assert [(row["completion_tokens"], row["cost_usd"]) for row in rows] == [(1000, 0.1), (2000, 0.2), (500, 0.05)]
    assert {row["cost_source"] for row in rows} == {"estimated"}


def test_the_sdks_take_a_refusal_as_final(priced):
    key = priced.new_key("final", budget_usd=0.1, budget_period="daily")
    dime(priced, key)
    with pytest.raises(openai.RateLimitError) as from_openai:
        openai.OpenAI(base_url=f"{priced.url}/v1", api_key=key).chat.completions.create(model="dime", messages=HELLO)
    with pytest.raises(anthropic.RateLimitError) as from_anthropic:
        anthropic.Anthropic(base_url=priced.url, api_key=key).messages.create(
            model="dime", max_tokens=9, messages=HELLO
        )
    tomorrow = datetime.now(UTC).date() + timedelta(1)
    words = f"The daily budget of $0.10 for key `final` is used up: $0.10 is spent. It resets at {tomorrow}T00:00:00Z."
    assert from_openai.value.body["message"] == from_anthropic.value.body["error"]["message"] == words
    assert (from_openai.value.code, from_anthropic.value.body["type"]) == ("budget_exceeded", "error")
    for refusal in (from_openai.value.response, from_anthropic.value.response):
        assert refusal.request.headers["x-stainless-retry-count"] == "0"
        assert (refusal.headers["x-budget-remaining-usd"], refusal.headers.get("retry-after")) == ("0.00", None)


def test_a_stream_carries_what_was_left_when_it_began(priced, provider):
    provider.script = CHAT.script
    key = priced.new_key(unique("key"), budget_usd=2)
    assert dime(priced, key, stream=True).headers["x-budget-remaining-usd"] == "2.00"
    assert "x-budget-remaining-usd" not in CHAT.call(priced).headers


def test_members_and_workspaces_cap_all_their_keys(priced):
    assert priced.http.post("/api/workspaces", json={"name": "evals", "budget_usd": 0.3}).is_success
    add_member(priced, "capped", workspace="evals", budget_usd=0.2)
    add_member(priced, "uncapped", workspace="evals")
    one, two, other = (priced.new_key(unique("key"), member=name) for name in ("capped", "capped", "uncapped"))
    assert [dime(priced, key).status_code for key in (one, two)] == [200, 200]
    refusal = dime(priced, one)
    assert (code_of(refusal), "for member `capped` is used up" in refusal.text) == ((429, "user_budget_exceeded"), True)
    assert dime(priced, other).status_code == 200
    assert "for workspace `evals` is used up" in dime(priced, other).text
    assert spend_of(priced, "evals", 3, "workspaces")["period_spend_usd"] == 0.3
    assert priced.http.post("/api/workspaces/evals/budget/reset").is_success
    assert [dime(priced, key).status_code for key in (one, other)] == [429, 200]


def test_each_run_has_its_own_cap_and_calls_with_no_id_share_one(priced):
    key, other = (priced.new_key(unique("key"), run_budget_usd=0.2) for _ in "12")

    def in_session():
        return CHAT.call(priced, key, {"x-claude-code-session-id": "s1"}, model="dime", max_tokens=1000)

    for call in (lambda: dime(priced, key, "a"), lambda: dime(priced, key, "b"), in_session, lambda: dime(priced, key)):
        assert statuses(3, call) == [200, 200, 429]
    assert "for run `a`" in dime(priced, key, "a").text
    assert dime(priced, other, "a").status_code == 200


def test_a_change_or_a_reset_holds_from_the_next_call(priced):
    key = priced.new_key("changing")
    assert dime(priced, key).status_code == 200
    priced.http.patch("/api/api-keys/changing", json={"budget_usd": 0.2})
    assert statuses(2, lambda: dime(priced, key)) == [200, 429]
    priced.http.post("/api/api-keys/changing/budget/reset")
    key = priced.http.post("/api/api-keys/changing/rotate").json()["key"]
    assert statuses(3, lambda: dime(priced, key)) == [200, 200, 429]
    spend = spend_of(priced, "changing", 4)
    assert (spend["total_spend_usd"], spend["period_spend_usd"]) == (0.4, 0.2)
    assert datetime.now(UTC) - datetime.fromisoformat(spend["period_start"]) < timedelta(minutes=5)
    priced.http.patch("/api/api-keys/changing", json={"budget_usd": None})
    assert dime(priced, key).status_code == 200


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=["stop", "crash"])
def test_spend_survives_and_an_open_call_counts_at_its_worst(start, provider, database_url, how):
    gateway = start(extra=MODELS, database_url=database_url)
    provider.script = uses_its_limit
    key = gateway.new_key("lasting", budget_usd=0.4, run_budget_usd=0.3)
    assert statuses(2, lambda: dime(gateway, key, "run")) == [200, 200]
    provider.script = lambda exchange: exchange.wait_for_hang_up()
    request = CHAT.request | {"model": "dime", "max_tokens": 1000}
    with gateway.send_raw(CHAT.path, request, {"x-api-key": key, "x-correlation-id": "run"}):
        eventually(lambda: len(provider.received) == 3)
        gateway.stop(how)
    gateway.start()
    provider.script = uses_its_limit
    assert "for run `run` is used up" in dime(gateway, key, "run").text
    assert statuses(2, lambda: dime(gateway, key, "next")) == [200, 429]


def test_a_run_whose_spend_cannot_be_read_is_refused(start, provider):
    provider.script = uses_its_limit
    with Postgres() as postgres:
        gateway = start(extra=MODELS, database_url=postgres.new_database())
        key = gateway.new_key("outage", budget_usd=1, run_budget_usd=0.2)
        assert dime(gateway, key, "known").status_code == 200
        postgres.stop()
        assert code_of(dime(gateway, key, "new")) == (503, "budget_check_unavailable")
        postgres.start()
        eventually(lambda: dime(gateway, key, "new").status_code == 200)
        assert statuses(2, lambda: dime(gateway, key, "known")) == [200, 429]


def test_an_abandoned_call_that_the_provider_never_answers_spends_its_reservation(priced, provider):
    name = unique("key")
    key = priced.new_key(name, budget_usd=0.25)
    provider.script = lambda exchange: exchange.wait_for_hang_up(0.5)
    with priced.send_raw(CHAT.path, {"model": "dime", "max_tokens": 2000}, {"x-api-key": key}):
        eventually(lambda: provider.received)
    assert spend_of(priced, name, 1)["total_spend_usd"] == 0.2


def test_a_server_that_starts_while_another_stops_counts_its_last_calls(start, provider):
    old = start(extra=MODELS)
    key = old.new_key("agent", budget_usd=0.1)
    provider.script = lambda exchange: exchange.wait_for_hang_up()
    with old.send_raw(CHAT.path, {"model": "dime", "max_tokens": 1000}, {"x-api-key": key}):
        eventually(lambda: provider.received)
        old.process.terminate()
        assert code_of(dime(start(extra=MODELS), key)) == (429, "budget_exceeded")
