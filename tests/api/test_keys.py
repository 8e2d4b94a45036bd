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
