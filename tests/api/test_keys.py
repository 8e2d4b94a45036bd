import re

import httpx2
import pytest

from tests.support.samples import CHAT


@pytest.mark.parametrize("header", ["authorization", "x-api-key", "x-counterfoil-key"])
def test_a_key_works_in_any_header_until_it_is_revoked(any_gateway, provider, header):
    def call():
        value = f"Bearer {key}" if header == "authorization" else key
        return httpx2.post(any_gateway.url + CHAT.path, json=CHAT.request, headers={header: value}, trust_env=False)

    provider.script = CHAT.script
    key = any_gateway.new_key(header)
    assert re.fullmatch("sk-[0-9a-f]{64}", key)
    assert any_gateway.row(call())["api_key_name"] == header
    assert key not in any_gateway.http.get("/api/api-keys").text
    assert any_gateway.http.delete(f"/api/api-keys/{header}").status_code == 204
    assert call().status_code == 401


def test_a_key_is_stored_only_as_a_hash(gateway, provider):
    provider.script = CHAT.script
    key = gateway.new_key("hashed")
    gateway.row(CHAT.call(gateway, key))
    assert not [path for path in gateway.data_dir.glob("*.db*") if key.encode() in path.read_bytes()]


def test_a_name_is_taken_once(any_gateway):
    assert [any_gateway.http.post("/api/api-keys", json={"name": "twice"}).status_code for _ in "12"] == [200, 409]


@pytest.mark.parametrize("name", ["", "a/b", "..", "nul\0", "x" * 129, 7])
def test_a_bad_name_is_refused(gateway, name):
    assert gateway.http.post("/api/api-keys", json={"name": name}).json()["error"]["param"] == "name"


def test_a_plain_key_cannot_make_keys(gateway):
    headers = {"authorization": f"Bearer {gateway.new_key('plain')}"}
    assert gateway.http.post("/api/api-keys", json={"name": "more"}, headers=headers).status_code == 403


def test_what_is_set_comes_back_and_a_change_leaves_the_rest(any_gateway):
    fields = {
        "tags": ["ci", "nächtlich"],
        "allowed_models": ["gpt-*"],
        "allowed_mcp_servers": [],
        "expires_at": "2999-01-31T09:00:00Z",
        "rate_limit_rpm": 60,
        "budget_usd": 12.34,
        "budget_period": "monthly",
        "budget_reset_day": 31,
        "budget_mode": "soft",
        "run_budget_usd": 0.5,
    }
    any_gateway.new_key("full", **fields)
    change = {"name": "fuller", "allowed_models": None, "budget_period": None}
    changed = any_gateway.http.patch("/api/api-keys/full", json=change).json()
    assert changed == any_gateway.http.get("/api/api-keys/fuller").json() == changed | fields | change


def test_rotating_ends_the_old_secret(any_gateway, provider):
    provider.script = CHAT.script
    old = any_gateway.new_key("rotated")
    new = any_gateway.http.post("/api/api-keys/rotated/rotate").json()["key"]
    assert [CHAT.call(any_gateway, key).status_code for key in (old, new)] == [401, 200]


@pytest.mark.parametrize(
    "field",
    [
        '"budget_usd": -1',
        '"budget_usd": NaN',
        '"budget_usd": 1e400',
        '"budget_usd": true',
        '"budget_period": "yearly"',
        '"budget_reset_day": 32',
        '"rate_limit_rpm": 0',
        '"expires_at": "soon"',
        '"expires_at": "9999-12-31T23:59:59-12:00"',
        '"allowed_models": "gpt-4o"',
        '"tags": ["\\ud800"]',
        '"tags": null',
        '"budget": 1',
    ],
)
def test_a_bad_limit_is_refused_by_name(gateway, field):
    reply = gateway.http.post("/api/api-keys", content=f'{{"name": "bad", {field}}}')
    assert (reply.status_code, reply.json()["error"]["param"]) == (422, field.split('"')[1])
