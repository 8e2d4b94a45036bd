import time

import pytest

from counterfoil.budgets.rate_limits import RateLimiter
from counterfoil.core.errors import Rejection
from tests.support.budgets import dime, statuses, unique
from tests.support.gateway import eventually
from tests.support.people import add_member, bearer, code_of
from tests.support.samples import CHAT, chunk


def test_a_rate_limit_refuses_with_retry_after(priced, provider):
    key = priced.new_key("hasty", rate_limit_rpm=3)
    assert statuses(3, lambda: dime(priced, key)) == [200] * 3
    refusal = dime(priced, key)
    assert code_of(refusal) == (429, "rate_limit_exceeded")
    assert 0 < int(refusal.headers["retry-after"]) <= 60
    assert len(provider.received) == 3
    priced.http.patch("/api/api-keys/hasty", json={"rate_limit_rpm": 4})
    assert statuses(2, lambda: dime(priced, key)) == [200, 429]


def test_the_rate_window_slides_and_refusals_do_not_count():
    def wait_at(second):
        moments.append(second)
        try:
            limiter.admit(1, 2)
        except Rejection as refusal:
            return int(refusal.headers["retry-after"])
        return 0

    moments = []
    limiter = RateLimiter(moments.pop)
    assert [wait_at(second) for second in (0, 30, 45, 59.5, 60, 61, 90)] == [0, 0, 15, 1, 0, 29, 0]


@pytest.mark.parametrize(
    ("allowed", "fields", "status"),
    [
        (None, {"model": "huge"}, 200),
        ([], {"model": "small"}, 403),
        (["small"], {"model": "small"}, 200),
        (["small"], {"model": "small:online"}, 403),
        (["small*"], {"model": "small-2"}, 200),
        (["small*"], {"model": "small-in-name"}, 403),
        (["small-in-name"], {"model": "small-in-name"}, 200),
        (["small-in-name"], {"model": "huge"}, 403),
        (["small"], {"model": "small", "models": ["small"]}, 200),
        (["small"], {"model": "small", "models": ["small", "huge"]}, 403),
        (["small"], {"model": "small", "fallbacks": [{"model": "huge"}]}, 403),
        (["small"], {"model": "small", "tools": [{"type": "advisor", "model": "huge"}]}, 403),
    ],
    ids=str,
)
def test_a_key_reaches_only_its_models(priced, provider, allowed, fields, status):
    reply = dime(priced, priced.new_key(unique("key"), allowed_models=allowed), **fields)
    assert (reply.status_code, len(provider.received)) == (status, status == 200)
    assert reply.is_success or code_of(reply) == (403, "model_not_allowed")


@pytest.mark.parametrize("limit", [{"allowed_models": ["small"]}, {"budget_usd": 1}], ids=str)
def test_a_field_with_two_readings_gets_nothing_past_a_limit(priced, provider, limit):
    key = priced.new_key(unique("key"), **limit)
    for fields in (
        '"model":"huge","model":"small"',
        '"\\u006dodel":"huge", "model":"small"',
        '"model":"small","Model":"huge"',
        '"model":"small","n":12,"n":1',
        '"model":"small","max_tokens":1,"max_token\N{LATIN SMALL LETTER LONG S}":9000',
    ):
        reply = priced.http.post(CHAT.path, content=f"{{{fields}}}", headers=bearer(key))
        assert code_of(reply) == (400, "ambiguous_request")
    assert not provider.received


def test_unusual_json_with_one_reading_passes_a_limit(priced):
    key = priced.new_key(unique("key"), allowed_models=["dime"], budget_usd=1)
    body = '\ufeff{ "model" : "dime",\r\n"extraBody":{"a":1,"a":2}, "caf\\u00e9": NaN, "max_tokens": 9 }\n'
    assert priced.http.post(CHAT.path, content=body, headers=bearer(key)).status_code == 200


def test_a_key_with_a_list_must_name_its_model(priced, provider):
    key = priced.new_key(unique("key"), allowed_models=["small"])
    reply = priced.http.post("/v1/responses", json={"prompt": {"id": "stored"}}, headers=bearer(key))
    assert (code_of(reply), provider.received) == ((403, "model_not_allowed"), [])


def test_the_model_list_holds_only_allowed_models(priced, provider):
    provider.replies({"data": [{"id": "small"}, {"id": "huge"}]})
    key = priced.new_key(unique("key"), allowed_models=["small*", "dime"])
    assert {each["id"] for each in priced.http.get("/v1/models", headers=bearer(key)).json()["data"]} == {
        "small",
        "dime",
    }


def test_a_key_expires(priced):
    key = priced.new_key("brief", expires_at=time.time() + 3600)
    assert dime(priced, key).status_code == 200
    priced.http.patch("/api/api-keys/brief", json={"expires_at": "2020-01-01T00:00:00Z"})
    refusal = dime(priced, key)
    assert code_of(refusal) == (401, "key_expired")
    assert priced.row(refusal)["api_key_name"] == "brief"


@pytest.mark.parametrize(
    ("method", "path", "body", "verdict"),
    [
        ("POST", "/api/api-keys/{name}/stop", None, (401, "key_disabled")),
        ("DELETE", "/api/api-keys/{name}", None, (401, "key_revoked")),
        ("PATCH", "/api/members/{name}", {"is_active": False}, (401, "key_revoked")),
        ("POST", "/api/runs/team/{name}/stop", None, (403, "run_stopped")),
    ],
)
def test_a_stop_cuts_open_streams_and_no_others(priced, provider, method, path, body, verdict):
    def endless(exchange):
        exchange.start_stream()
        exchange.write(chunk({"content": "Hi"}))
        hung_up.append(exchange.wait_for_hang_up())

    provider.script, hung_up, name = endless, [], unique("stopped")
    key = priced.new_key(name, member=add_member(priced, name), budget_usd=1)
    request = CHAT.request | {"model": "dime", "max_tokens": 1000, "stream": True}
    headers = {"x-api-key": key, "x-correlation-id": f"team/{name}"}
    with priced.send_raw(CHAT.path, request, headers) as stopped, priced.send_raw(CHAT.path, request) as bystander:
        assert all(stream.recv(1) for stream in (stopped, bystander))
        assert priced.http.request(method, path.format(name=name), json=body).is_success
        assert b"[DONE]" not in stopped.makefile("rb").read()
        [row] = priced.rows(1, api_key=name)
        assert eventually(lambda: hung_up) == [True]
    assert (row["status_code"], row["log_metadata"]["error_code"], row["cost_source"]) == (*verdict, "estimated")
    assert dime(priced, key, f"team/{name}").status_code == verdict[0]


def test_a_stopped_run_or_key_can_be_resumed(priced):
    def call():
        return CHAT.call(priced, key, {"session-id": "paused"}, max_tokens=5).status_code

    key = priced.new_key("paused")
    priced.http.post("/api/runs/paused/stop")
    assert (call(), dime(priced, key, "another").status_code) == (403, 200)
    assert "paused" in [run["run_id"] for run in priced.http.get("/api/runs/stopped").json()]
    priced.http.delete("/api/runs/paused/stop")
    priced.http.post("/api/api-keys/paused/stop")
    assert call() == 401
    priced.http.patch("/api/api-keys/paused", json={"is_active": True})
    assert call() == 200
