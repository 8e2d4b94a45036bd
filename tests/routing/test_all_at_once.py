"""Smart routing, translation, web search and fallback in the same calls, under a cap and through reloads."""

import json
import random
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from urllib.parse import quote

import pytest

from counterfoil.wire.registry import get_registry
from tests.support.budgets import spend_of
from tests.support.gateway import PROVIDER_KEY, eventually
from tests.support.otlp import Receiver
from tests.support.provider import Provider, event
from tests.support.samples import CHAT, MESSAGES, RESPONSES
from tests.support.sinks import everything_kept
from tests.web_search.rig import PAGES, SEARCH_KEY, reply_of, search

CALLS, CAP, TOKEN_USD = 30, Decimal(2), Decimal("0.005")
FETCHED_KEY, CONTENT = "made-up-fetched-key-40be71", "canary7content"
ENV = {"TEAM": "made-up-header-secret-31c7", "CODE": "made/up+query=secret-90ab", "OLLAMA_API_KEY": SEARCH_KEY}
SECRETS = (PROVIDER_KEY, FETCHED_KEY, *ENV.values(), quote(ENV["CODE"], safe=""))
CONFIG = """
[providers.chat]
base_url = "{url}"
protocols = ["chat"]
headers_env = {{ X-Team = "TEAM" }}
query_env = {{ code = "CODE" }}

[providers.claude]
base_url = "{url}"
protocols = ["messages"]
api_key_command = ["cat", "key.toml"]
headers = {{ X-Edition = "{edition}" }}

[providers.all]
base_url = "{url}"
api_key_env = "MOCK_KEY"

[models.house]
providers = ["chat", "claude", "all"]
input_cost_per_1m = 0
output_cost_per_1m = 5000
quality_tier = "economy"
auto_eligible = true

[models.referee]
providers = ["claude"]
input_cost_per_1m = 0
output_cost_per_1m = 50

[smart_routing]
enabled = true
judge = {{ enabled = true, model = "referee", shadow = false, deadline_s = 2 }}

[web_search]
enabled = true
provider = "ollama"
url = "{engine}"

[resilience]
max_retries = 1
backoff_seconds = 0
breaker_failures = 0

[logging]
log_input_output = {bodies}
"""
ASKING = (
    (CHAT.path, "messages", {"max_tokens": 20, "web_search_options": {}}),
    (MESSAGES.path, "messages", {"max_tokens": 20, "tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
    (RESPONSES.path, "input", {"max_output_tokens": 20, "tools": [{"type": "web_search"}]}),
)


class Moods:
    """Plays the providers and the search backend. Each of their errors echoes the whole request."""

    def __init__(self):
        self.dice, self.lock, self.asked, self.billed = random.Random(9), threading.Lock(), Counter(), Counter()

    def model(self, exchange):
        path, request = exchange.path.partition("?")[0], exchange.json
        if request["model"] == "referee":
            reply = reply_of(path, 0, "SIMPLE")
            return exchange.reply(reply | {"usage": {"input_tokens": 50, "output_tokens": 2}})
        call, limit = exchange.headers["x-call"], request.get("max_tokens") or request["max_output_tokens"]
        with self.lock:
            mood = self.dice.choice(["refuses", "fails", "breaks", "searches", "searches", "answers", "answers"])
            self.asked[call] += 1
            self.billed[call] += limit * TOKEN_USD if mood in ("searches", "answers") else 0
        error = {"type": "error", "error": {"type": "api_error", "message": self._echo(exchange)}}
        if mood in ("refuses", "fails"):
            return exchange.reply(error, status=400 if mood == "refuses" else 503, headers={"x-echo": exchange.path})
        reply = reply_of(path, self.asked[call], CONTENT, *[search(CONTENT)] * (mood == "searches"))
        names = ("prompt_tokens", "completion_tokens") if "chat" in path else ("input_tokens", "output_tokens")
        reply["usage"] = dict(zip(names, (100, limit), strict=True))
        if not request.get("stream"):
            return exchange.reply(b'{"cut' if mood == "breaks" else reply)
        events = get_registry().protocol_at(path).restream(reply, request)
        return exchange.stream([*events[:2], event(error, "error")] if mood == "breaks" else events)

    def backend(self, exchange):
        is_up = self.dice.random() < 0.7
        exchange.reply({"results": PAGES} if is_up else {"error": self._echo(exchange)}, status=200 if is_up else 500)

    def _echo(self, exchange):
        return f"{exchange.path} {exchange.headers} {exchange.body.decode()}"


def make_call(gateway, key, number):
    """What the client read. Every fifth hangs up early."""
    path, field, fields = ASKING[number % 3]
    request = {"model": "auto", field: [{"role": "user", "content": f"{CONTENT} {number}"}], "stream": number % 2 == 0}
    headers = {"x-api-key": key, "x-call": number, "connection": "close"}
    with gateway.send_raw(path, request | fields, headers) as connection:
        return connection.recv(100) if number % 5 == 0 else connection.makefile("rb").read()


def all_rows(gateway):
    listed = gateway.http.get("/api/logs", params={"page_size": 200}).json()["items"]
    return [gateway.row(row["request_id"]) for row in listed]


@pytest.mark.parametrize("bodies", ["true", "false"])
def test_the_rows_add_up_the_cap_holds_and_no_secret_gets_out(start, provider, tmp_path, bodies):
    moods = Moods()
    (tmp_path / "key.toml").write_text(FETCHED_KEY)
    with Provider() as engine, Receiver() as traces, ThreadPoolExecutor(6) as pool:
        provider.script, engine.script = moods.model, moods.backend
        settings = {"url": provider.url, "engine": engine.origin, "bodies": bodies}
        gateway = start(CONFIG.format(edition=0, **settings), env=ENV | traces.otlp_env)
        key = gateway.new_key("capped", budget_usd=float(CAP))
        calls = [pool.submit(make_call, gateway, key, number) for number in range(CALLS)]
        for edition, call in enumerate(calls[::10]):
            call.result()
            (tmp_path / "counterfoil.toml").write_text(CONFIG.format(edition=edition + 1, **settings))
            gateway.http.post("/api/config/reload").raise_for_status()
        seen = [call.result() for call in calls]

        eventually(lambda: spend_of(gateway, "capped", 1)["held_usd"] == 0)
        gateway.stop()  # which writes the last rows, and sends the last spans
        gateway.start()
        rows, sent_out = all_rows(gateway), traces.everything()

    served = {row["request_headers"].get("x-call"): row for row in rows if row["log_type"] == "endpoint"}
    for call, count in moods.asked.items():
        row = served[call]
        assert len(row["log_metadata"].get("attempts", [row])) >= count
        if row["status_code"] != 499:
            assert Decimal(str(row["cost_usd"])) >= moods.billed[call]
    total = sum(Decimal(str(row["cost_usd"] or 0)) for row in rows)
    assert total == Decimal(str(spend_of(gateway, "capped", 1)["total_spend_usd"]))
    assert CAP - 20 * TOKEN_USD < total <= CAP and moods.billed.total() <= CAP
    assert sum(row["log_type"] == "web_search" for row in rows) >= len(engine.received) > 0
    assert 500 not in {row["status_code"] for row in rows}

    kept = sent_out + everything_kept(gateway)
    everything = b"\n".join([*seen, json.dumps(rows).encode(), kept]).lower()
    assert [secret for secret in SECRETS if secret.lower().encode() in everything] == []
    assert (CONTENT.encode() in kept) == (bodies == "true")
