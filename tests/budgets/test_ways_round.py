"""A key's cap and its rotation cannot be evaded."""

import threading

import httpx2
import pytest

from tests.support.budgets import dime, statuses, unique
from tests.support.people import bearer, code_of, logged_in
from tests.support.samples import CHAT


@pytest.mark.parametrize("cap", [{"budget_usd": 0.1}, {"run_budget_usd": 0.1}], ids=str)
def test_a_member_with_a_capped_key_gets_no_other_until_they_have_a_budget(priced, cap):
    member, given = unique("member"), unique("given")
    login = logged_in(priced, member)
    key = priced.new_key(given, member=member, **cap)

    def create(name, **fields):
        return priced.http.post("/api/api-keys", json={"name": name, **fields}, headers=login)

    assert statuses(2, lambda: dime(priced, key)) == [200, 429]
    for refusal in (create(unique("own")), create(unique("own"), budget_usd=0.1)):
        assert code_of(refusal) == (403, "permission_denied")
        assert f"members update {member} --budget" in refusal.text
    rotated = priced.http.post(f"/api/api-keys/{given}/rotate", headers=login).json()["key"]
    assert dime(priced, rotated).status_code == 429
    assert priced.http.delete(f"/api/api-keys/{given}", headers=login).is_success
    assert create(given).status_code == 403

    priced.http.patch(f"/api/members/{member}", json={"budget_usd": 0.2})
    own = create(given).json()["key"]
    assert statuses(2, lambda: dime(priced, own)) == [200, 429]


def test_a_cap_that_a_member_chose_does_not_stop_them_making_keys(priced):
    member = unique("member")
    login = logged_in(priced, member)
    priced.new_key(unique("uncapped"), member=member)
    for _ in range(2):
        assert priced.http.post(
            "/api/api-keys", json={"name": unique("own"), "budget_usd": 1}, headers=login
        ).is_success


def test_rotating_a_key_cuts_its_streams_and_no_others(priced, provider):
    name, may_end = unique("leaked"), threading.Event()
    leaked, other = priced.new_key(name), priced.new_key(unique("other"))

    def script(exchange):
        exchange.start_stream()
        exchange.write(CHAT.events[0])
        may_end.wait(30)
        exchange.write(b"".join(CHAT.events[1:]))
        exchange.end_stream()

    def open_stream(key):
        return priced.http.stream("POST", CHAT.path, json=CHAT.request | {"stream": True}, headers=bearer(key))

    provider.script = script
    with open_stream(leaked) as cut, open_stream(other) as kept:
        new = priced.http.post(f"/api/api-keys/{name}/rotate").json()["key"]
        with open_stream(new) as renewed:
            priced.new_key(unique("unrelated"))
            may_end.set()
            assert b"[DONE]" in kept.read()
            assert b"[DONE]" in renewed.read()
        with pytest.raises(httpx2.RemoteProtocolError):
            cut.read()
    row = priced.row(cut)
    assert (row["status_code"], "rotated" in row["error_message"]) == (401, True)
