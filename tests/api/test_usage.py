import csv
import io
import json
import os
import pty
import subprocess
from datetime import UTC, datetime

import pytest

from tests.support.gateway import COMMAND
from tests.support.people import bearer
from tests.support.samples import CHAT, MESSAGES, completion, message

ODD_REQUEST = MESSAGES.request | {"system": "cut \ud83d"}
FORMULAS = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "a;=1"]


@pytest.fixture(scope="module")
def key(any_gateway, provider_server):
    """Two chats of a key's own; and the admin's cached call, failure and six calls with no known price."""
    gateway, provider = any_gateway, provider_server
    key = gateway.new_key("app", tags=["prod", "web"])
    provider.replies(CHAT.reply, headers={"x-request-id": "req_invoice"})
    CHAT.call(gateway, key, {"x-correlation-id": "checkout"})
    provider.script = CHAT.script
    CHAT.call(gateway, key, stream=True)
    provider.replies(message({"input_tokens": 0, "cache_read_input_tokens": 1000, "output_tokens": 20}))
    gateway.http.post(MESSAGES.path, content=json.dumps(ODD_REQUEST, indent=2))
    provider.replies({"error": {}}, status=500)
    CHAT.call(gateway)
    provider.replies(completion(model="unheard-of"))
    for formula in FORMULAS:
        CHAT.call(gateway, model=formula)
    gateway.rows(10)
    return key


def stats(gateway, headers=None, **params):
    return gateway.http.get("/api/logs/usage-stats", params=params, headers=headers).json()


def test_the_summary_and_its_breakdowns(any_gateway, key):
    report = stats(any_gateway)
    expected = {"total_cost": 0.000254, "total_requests": 10, "unpriced_requests": 6, "success_rate": 90}
    expected |= {"total_input_tokens": 1800, "total_output_tokens": 180, "total_cache_read_tokens": 1000}
    expected |= {"total_cached_prompt_tokens": 1000, "total_cache_creation_tokens": 0, "cache_savings_usd": 0.0009}
    assert expected.items() <= report["summary"].items()
    assert 0 < report["summary"]["p50_ttft_ms"] == pytest.approx(report["summary"]["avg_ttft_ms"], rel=0.06)
    by_model = [(row["model"], row["provider"], row["requests"], row["cost"]) for row in report["by_model"]]
    assert by_model[:2] == [("claude-haiku-4-5", "mock", 1, 0.0002), ("gpt-4o-mini", "mock", 3, 0.000054)]
    assert {cost for *_, cost in by_model[2:]} == {None}
    assert [(row["provider"], row["unpriced_requests"]) for row in report["by_provider"]] == [("mock", 6)]
    (day,) = report["daily_usage"]
    assert (day["date"], day["by_model"]) == (str(datetime.now(UTC).date()), report["by_model"])
    assert sum(hour["requests"] for hour in any_gateway.http.get("/api/logs/usage-stats/hourly").json()) == 10
    assert stats(any_gateway, log_type="mcp")["summary"]["total_cost"] == 0


def test_a_key_sees_only_its_own_usage(any_gateway, key):
    own = stats(any_gateway, bearer(key))
    assert own["summary"]["total_requests"] == 2
    assert own == stats(any_gateway, tag="web") == any_gateway.http.get("/api/api-keys/app/usage").json()
    assert len(any_gateway.http.get("/api/logs/export?format=jsonl", headers=bearer(key)).text.splitlines()) == 2


@pytest.mark.parametrize(
    ("route", "field", "value"),
    [
        ("usage-stats", "group_by", "colour"),
        ("usage-stats", "end_date", "2026-02-30"),
        ("usage-stats/hourly", "start_date", "soon"),
        ("export", "format", "xlsx"),
        ("export", "colour", "red"),
        ("export", "bodies", "true"),
        ("export", "start_date", "1/2/2026"),
    ],
)
def test_a_bad_value_is_named(any_gateway, route, field, value):
    reply = any_gateway.http.get(f"/api/logs/{route}", params={field: value})
    assert (reply.status_code, reply.json()["error"]["param"]) == (422, field)


def test_an_export_finds_what_the_log_finds(any_gateway, key):
    both_halves = {"search": "app", "content": "hi"}  # a key's name, and a word of the replies
    cases = (({"search": "checkout"}, 1), ({"search": "SUM"}, 1), (both_halves, 2), ({"endpoint": "/v1/messages"}, 1))
    for filters, count in cases:
        lines = any_gateway.http.get("/api/logs/export", params={"format": "jsonl", **filters}).text.splitlines()
        rows = reversed(any_gateway.rows(count, **filters))
        assert [json.loads(line)["request_id"] for line in lines] == [row["request_id"] for row in rows]
    assert any_gateway.http.get("/api/logs/export?format=jsonl&search=SUM", headers=bearer(key)).text == ""


def test_the_command_prints_usage(any_gateway, key):
    lines = any_gateway.run("usage", "--by", "key,tag", "-n", "2").stdout.splitlines()
    assert "Cost         $0.000254 ($0.000254 computed, 6 unpriced calls not counted)" in lines
    assert [line.split()[:5] for line in lines[-3:-1]] == [
        ["admin", "-", "8", "$0.0002", "6"],
        ["app", "prod", "2", "$0.000054", "0"],
    ]
    assert lines[-1].startswith("And 1 more")
    assert json.loads(any_gateway.run("usage", "--json").stdout) == stats(any_gateway, group_by="model")
    assert "--by: must be among" in any_gateway.run("usage", "--by", "colour").stderr


def test_csv_has_the_providers_id_and_no_formula(any_gateway, key):
    assert any_gateway.run("export", "--out", "calls.csv").stderr == "Wrote 10 calls to calls.csv.\n"
    data = (any_gateway.folder / "calls.csv").read_bytes()
    assert data == any_gateway.http.get("/api/logs/export").content
    first, *rest = csv.DictReader(io.StringIO(data.decode()))
    expected = {"provider_request_id": "req_invoice", "cost_usd": "0.000027", "tags": "prod,web", "api_key_name": "app"}
    assert expected.items() <= first.items()
    assert [row["model"] for row in rest[3:]] == [*(f"'{formula}" for formula in FORMULAS[:-1]), "a;'=1"]
    assert {(row["cost_usd"], row["cost_source"]) for row in rest[3:]} == {("", "unknown")}


def test_json_lines_can_hold_the_bodies(any_gateway, key):
    lines = [json.loads(line) for line in any_gateway.run("export", "--bodies").stdout.splitlines()]
    assert (lines[2]["request_body"], lines[2]["cost_usd"]) == (ODD_REQUEST, 0.0002)
    assert [line["model"] for line in lines[4:]] == FORMULAS
    assert "cannot be written" in any_gateway.run("export", "--out", "missing/calls.csv").stderr


def test_an_export_shows_its_progress_on_a_terminal(any_gateway, key):
    screen, terminal = pty.openpty()
    env = any_gateway.env | {"TERM": "xterm"}
    done = subprocess.run([COMMAND, "export"], env=env, stdout=subprocess.PIPE, stderr=terminal, check=True)
    assert (b"10/10" in os.read(screen, 1 << 16), done.stdout.count(b"\n")) == (True, 11)
    os.close(screen)
    os.close(terminal)
