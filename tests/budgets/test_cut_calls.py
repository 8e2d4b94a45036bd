"""Calls that are cut short, against providers that keep their own bill."""

import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from tests.support.billing import Billing, Work, config_for_all
from tests.support.budgets import at_once, spend_of, unique
from tests.support.gateway import Gateway, eventually
from tests.support.people import bearer
from tests.support.recording import Studio
from tests.support.samples import CHAT, HELLO, MESSAGES, RESPONSES, chunk

WAIT = "[timeouts]\nbudget_wait_seconds = 0.3"
GIVES_UP = """
import os, urllib.request
url, key = os.environ["OPENAI_BASE_URL"] + "/chat/completions", {"x-api-key": os.environ["OPENAI_API_KEY"]}
urllib.request.urlopen(urllib.request.Request(url, b'{"model": "gpt-4o-mini", "messages": []}', key), timeout=0.5)
"""
LONG_PROMPT = [{"role": "user", "content": "word " * 8000}]


@pytest.fixture(scope="module")
def server(provider_server, tmp_path_factory):
    with Gateway(tmp_path_factory.mktemp("cuts"), config_for_all(provider_server.origin, WAIT)) as running:
        yield running


@pytest.fixture
def billing(provider):
    provider.script = Billing()
    return provider.script


class Caller:
    """A new key, with a cap of a dollar unless told otherwise."""

    def __init__(self, gateway, billing, cap=1):
        self.gateway, self.billing, self.name = gateway, billing, unique("key")
        self.key = gateway.new_key(self.name, budget_usd=cap)

    def call(self, sample, work, **fields):
        return sample.call(self.gateway, self.key, self.billing.add(work), **fields)

    def open(self, sample, work, **fields):
        headers = {"x-api-key": self.key, **self.billing.add(work)}
        return self.gateway.send_raw(sample.path, sample.request | fields, headers)

    def hang_up(self, sample, work, after=b"", **fields):
        """Hangs up at the provider's pause, once `after` has arrived. Tells whether the call was admitted."""
        with self.open(sample, work, **fields) as connection:
            received = b""
            while after not in received and b"budget_exceeded" not in received:
                received += connection.recv(65536)
            if b"budget_exceeded" in received:
                return False
            assert work.paused.wait(20)
        work.ended.wait(0.25)
        return True

    def booked(self, rows):
        return Decimal(str(spend_of(self.gateway, self.name, rows)["total_spend_usd"]))

    def row(self):
        [row] = self.gateway.rows(1, api_key=self.name)
        return self.gateway.row(row["request_id"])


@pytest.mark.parametrize("model", ["gpt-5", "other/gpt-5"])
def test_thirty_streams_that_are_cut_while_the_model_reasons_stay_within_the_cap(server, billing, model):
    caller, admitted = Caller(server, billing), 0
    for _ in range(30):
        work = Work(reasoning=50_000, pause_at=1)
        if caller.hang_up(CHAT, work, b"data:", model=model, stream=True, max_tokens=50_000):
            work.resume.set()
            caller.booked(admitted := admitted + 1)
    assert admitted == 2
    assert Decimal("0.99") < billing.total() == caller.booked(2) <= 1


@pytest.mark.parametrize("cap", [1, None])
@pytest.mark.parametrize(
    ("sample", "fields", "pause_at"),
    [
        (CHAT, {"model": "gpt-5"}, 0),
        (CHAT, {"model": "gpt-5", "stream": True}, 0),
        (CHAT, {"model": "other/gpt-4.1", "stream": True}, 2),
        (CHAT, {"model": "gpt-4.1", "stream": True, "messages": LONG_PROMPT}, 2),
        (CHAT, {"model": "gpt-4.1", "stream": True}, 6),  # after its finish reason
        (RESPONSES, {"model": "gpt-5", "stream": True}, 2),
        (MESSAGES, {"model": "claude-sonnet-4-6"}, 0),
        (MESSAGES, {"model": "gpt-5", "stream": True, "max_tokens": 900}, 2),  # translated
    ],
)
def test_a_response_that_would_be_billed_unseen_is_read_to_its_end(server, billing, sample, fields, pause_at, cap):
    caller, work = Caller(server, billing, cap), Work(reasoning=300, pause_at=pause_at)
    after = b'"stop"' if pause_at == 6 else b"ab ab" * bool(pause_at)
    caller.hang_up(sample, work, after, **fields)
    work.resume.set()
    row = caller.row()
    assert (row["status_code"], row["cost_source"], work.saw_hang_up) == (499, "computed", False)
    assert Decimal(str(row["cost_usd"])) == billing.total()
    assert row["log_metadata"]["client_left_ms"] < row["response_time_ms"]
    assert caller.call(CHAT, Work(), model="gpt-5").is_success


def test_the_record_keeps_only_what_the_client_was_sent(server, billing):
    caller, work = Caller(server, billing), Work(text=8, pause_at=2)
    server.set_logging(log_input_output=True)
    caller.hang_up(CHAT, work, b"ab ab", model="gpt-5", stream=True)
    work.resume.set()
    row = caller.row()
    assert (row["completion_tokens"], row["response_body"]["choices"][0]["message"]["content"]) == (8, "ab ab ")


@pytest.mark.parametrize(
    ("sample", "fields", "pause_at"),
    [(CHAT, {"model": "gpt-4.1"}, 2), (MESSAGES, {"model": "claude-sonnet-4-6", "messages": LONG_PROMPT}, 3)],
)
def test_a_provider_that_stops_and_shows_its_work_is_hung_up_on(server, billing, sample, fields, pause_at):
    caller, work = Caller(server, billing), Work(text=8000, pause_at=pause_at)
    caller.hang_up(sample, work, b'ab "}', stream=True, max_tokens=8000, **fields)
    assert billing.total() <= caller.booked(1) < billing.total() * Decimal("1.6")
    assert work.saw_hang_up


@pytest.mark.parametrize(
    ("thinking", "pause_at", "after"),
    [("disabled", 3, b"ab ab"), ("adaptive", 2, b'"thinking"'), ("adaptive", 5, b"ab ab")],
)
def test_twenty_escapes_neither_pass_the_cap_nor_lose_it(server, billing, thinking, pause_at, after):
    caller = Caller(server, billing)
    fields = {"model": "claude-sonnet-4-6", "max_tokens": 64_000, "stream": True, "thinking": {"type": thinking}}
    for _ in range(20):
        work = Work(reasoning=30_000, text=400, pause_at=pause_at)
        assert caller.hang_up(MESSAGES, work, after, messages=[{"role": "user", "content": "word " * 2000}], **fields)
    assert billing.total() <= caller.booked(20) < billing.total() + Decimal("0.1")
    assert all(work.saw_hang_up for work in billing.works)


def test_output_that_waited_behind_a_slow_client_is_counted(server, provider):
    def script(exchange):
        exchange.start_stream()
        for _ in range(1000):
            exchange.write(chunk({"content": "word"}, model="gpt-4.1", obfuscation="x" * 10_000))
            written.append(1)
        exchange.wait_for_hang_up()

    def is_held_back():
        before = len(written)
        time.sleep(0.3)
        return len(written) == before > 0

    provider.script, written, caller = script, [], Caller(server, Billing())
    with caller.open(CHAT, Work(), model="gpt-4.1", stream=True):
        eventually(is_held_back)
    assert caller.row()["completion_tokens"] == len(written)


def test_thinking_that_is_not_shown_counts_for_as_long_as_it_went_on(server, billing):
    caller, work = Caller(server, billing), Work(reasoning=30_000, pause_at=2)
    fields = {"model": "claude-sonnet-4-6", "max_tokens": 64_000, "stream": True, "thinking": {"type": "adaptive"}}
    with caller.open(MESSAGES, work, **fields):
        time.sleep(1.5)
    assert Decimal("0.0012") < billing.total() <= caller.booked(1) < Decimal("0.03")


def test_an_escape_before_the_input_is_counted_waits_for_that_count(server, billing):
    caller, work = Caller(server, billing), Work(pause_at=0)
    caller.hang_up(MESSAGES, work, model="claude-sonnet-4-6", max_tokens=64_000, stream=True, messages=LONG_PROMPT)
    work.resume.set()
    assert billing.total() <= caller.booked(1) < billing.total() + Decimal("0.01")


@pytest.mark.parametrize("backend_stops", [True, False])
@pytest.mark.parametrize("breaks", [True, False])
def test_openrouter_is_asked_what_a_cut_stream_cost(server, billing, backend_stops, breaks):
    caller = Caller(server, billing)
    work = Work(reasoning=700, text=400, pause_at=2, breaks=breaks, backend_stops=backend_stops)
    caller.hang_up(CHAT, work, b"ab ab", model="openrouter/gpt-5", stream=True)
    row = caller.row()
    assert (row["cost_source"], row["completion_tokens"]) == ("reported", 800 if backend_stops else 1100)
    assert Decimal(str(row["cost_usd"])) == billing.total()


@pytest.mark.parametrize("cap", [1, None])
@pytest.mark.parametrize(
    ("sample", "fields", "pause_at"),
    [
        (CHAT, {"model": "gpt-5", "max_tokens": 20_000}, 0),
        (CHAT, {"model": "gpt-5", "max_tokens": 20_000, "stream": True}, 1),
        (CHAT, {"model": "other/gpt-5", "max_tokens": 10_000, "n": 2, "stream": True}, 2),
        (RESPONSES, {"model": "gpt-5", "max_output_tokens": 20_000, "stream": True}, 1),
    ],
)
def test_a_broken_connection_counts_for_all_that_was_allowed(server, billing, sample, fields, pause_at, cap):
    caller = Caller(server, billing, cap)
    caller.hang_up(
        sample, Work(reasoning=9000, text=20_000, pause_at=pause_at, breaks=True), service_tier="default", **fields
    )
    row = caller.row()
    assert (round(row["cost_usd"], 2), row["cost_source"]) == (0.2, "estimated")
    assert round(billing.total(), 2) == Decimal("0.2")


def test_a_stored_response_gives_the_usage_of_a_broken_stream(server, billing):
    caller, work = Caller(server, billing), Work(reasoning=500, pause_at=2, breaks=True)
    with caller.open(RESPONSES, work, model="other/gpt-5", stream=True) as connection:
        assert b"response.completed" not in connection.makefile("rb").read()
    row = caller.row()
    assert (row["status_code"], row["cost_source"], row["completion_tokens"]) == (502, "computed", 600)


@pytest.mark.parametrize("stream", [True, False])
def test_a_revoked_key_is_cut_off_at_once_and_its_call_is_still_billed(server, billing, stream):
    caller, work = Caller(server, billing), Work(reasoning=5000, pause_at=2 * stream)
    with caller.open(CHAT, work, model="gpt-5", stream=stream) as connection:
        assert work.paused.wait(20)
        assert server.http.post(f"/api/api-keys/{caller.name}/stop").is_success
        if stream:
            assert b"[DONE]" not in connection.makefile("rb").read()
        else:
            assert connection.recv(65536).startswith(b"HTTP/1.1 401")
    work.resume.set()
    row = caller.row()
    assert (row["status_code"], row["log_metadata"]["error_code"]) == (401, "key_disabled")
    assert Decimal(str(row["cost_usd"])) == billing.total()


@pytest.mark.parametrize(
    ("stream", "method", "action"), [(True, "DELETE", ""), (False, "DELETE", ""), (False, "POST", "/cancel")]
)
def test_a_background_response_that_is_cancelled_or_deleted_keeps_its_reservation(
    server, billing, stream, method, action
):
    caller, fields = Caller(server, billing), {"model": "gpt-5", "background": True, "max_output_tokens": 99_000}
    work = Work(reasoning=99_000, pause_at=1)
    if stream:
        caller.hang_up(RESPONSES, work, b"response.created", stream=True, **fields)
        caller.row()
    else:
        assert caller.call(RESPONSES, work, **fields).is_success
    path = f"/v1/responses/{work.response_id}{action}"
    assert server.http.request(method, path, headers=bearer(caller.key)).is_success
    assert Decimal("0.99") < billing.total() <= caller.booked(1) < 1


def test_a_finished_background_response_is_fetched_before_it_is_deleted(server, billing):
    caller, work = Caller(server, billing), Work()
    caller.call(RESPONSES, work, model="gpt-5", background=True)
    work.resume.set()
    assert server.http.delete(f"/v1/responses/{work.response_id}", headers=bearer(caller.key)).is_success
    assert caller.booked(1) == billing.total()


def test_lost_calls_with_no_limit_each_cost_at_most_half_of_what_is_left(server, billing):
    caller, left = Caller(server, billing), Decimal(1)
    for count in range(1, 5):
        work = Work(reasoning=128_000, pause_at=0, breaks=True)
        assert caller.call(CHAT, work, model="gpt-5").status_code == 502
        assert left * Decimal("0.49") < work.billed <= left / 2
        left = 1 - caller.booked(count)
    assert caller.call(CHAT, Work(), model="gpt-5").is_success
    assert billing.total() <= caller.booked(5) <= 1


def test_five_slow_calls_with_no_limit_all_succeed_at_once(server, billing, provider):
    caller, works = Caller(server, billing), [Work(pause_at=0) for _ in range(5)]
    with ThreadPoolExecutor(5) as pool:
        replies = [pool.submit(caller.call, CHAT, work, model="gpt-5") for work in works]
        assert all(work.paused.wait(20) for work in works)
        for work in works:
            work.resume.set()
    assert [reply.result().status_code for reply in replies] == [200] * 5
    limits = [request.json["max_completion_tokens"] for request in provider.received]
    assert max(limits) > 49_000 and min(limits) > 4000 and sum(limits) <= 100_000


def test_a_call_with_no_limit_is_left_alone_while_its_maximum_is_half_of_the_budget_or_less(server, billing, provider):
    caller = Caller(server, billing, cap=20)
    assert all(reply.is_success for reply in at_once(5, lambda: caller.call(CHAT, Work(), model="gpt-5")))
    assert [request.json for request in provider.received] == [{"model": "gpt-5", "messages": HELLO}] * 5


@pytest.mark.parametrize("cap", [1, None])
@pytest.mark.parametrize("ending", ["timeout", signal.SIGTERM, signal.SIGKILL])
def test_a_call_whose_end_is_never_seen_counts_at_its_limit(start, billing, provider, ending, cap):
    timeouts = "[timeouts]\nsilence_seconds = 0.5" * (ending == "timeout")
    gateway = start(config_for_all(provider.origin, timeouts), env={"COUNTERFOIL_GRACE_SECONDS": "0"})
    caller, work = Caller(gateway, billing, cap), Work(reasoning=50_000, pause_at=1)
    caller.hang_up(CHAT, work, b"data:", model="gpt-5", stream=True, max_tokens=50_000)
    if ending != "timeout":
        gateway.stop(ending)
        gateway.start()
    assert eventually(work.ended.is_set)
    assert (round(caller.booked(1), 2), round(billing.total(), 2)) == (Decimal("0.5"), Decimal("0.5"))


def test_record_waits_for_the_cost_of_a_call_that_its_command_gave_up(provider, tmp_path):
    provider.script = lambda exchange: (time.sleep(1.5), exchange.reply(CHAT.reply))
    studio = Studio(tmp_path, provider)
    done = studio.run("record", "-o", "run.cfr", "--budget", "1", "--", sys.executable, "-I", "-c", GIVES_UP)
    assert "Waiting for the provider" in done.stderr
    assert f"Budget: ${CHAT.cost_usd:f} of $1.00 used." in done.stderr
