from ipaddress import ip_network

import pytest

from counterfoil.access.lockout import Lockout
from counterfoil.core.errors import Rejection
from counterfoil.gateway.request_info import find_client_ip
from tests.support.budgets import at_once, statuses
from tests.support.gateway import config_for
from tests.support.nodes import cluster
from tests.support.people import PASSWORD, add_member, code_of, log_in
from tests.support.samples import CHAT

BAD_KEY = "sk-made-up-and-wrong-0123456789"


def test_a_lockout_stops_bad_keys_only(start, provider):
    gateway = start()
    provider.script = CHAT.script
    assert statuses(10, lambda: CHAT.call(gateway, BAD_KEY)) == [401] * 10
    refusal = CHAT.call(gateway, BAD_KEY, {"x-forwarded-for": "203.0.113.9"})
    assert code_of(refusal) == (429, "too_many_auth_failures")
    assert 0 < int(refusal.headers["retry-after"]) <= 300
    assert CHAT.call(gateway).status_code == 200
    row = gateway.row(refusal)
    assert (row["log_type"], row["event_type"], row["client_ip"]) == ("audit", "authentication", "127.0.0.1")
    assert (row["request_headers"]["authorization"], row["request_body"]) == ("Bea***6789", None)


def test_behind_a_trusted_proxy_each_client_is_counted_apart(start):
    gateway = start(extra='[security]\ntrusted_proxies = ["127.0.0.0/8"]\nmax_bad_keys = 2')

    def status_from(addresses):
        return CHAT.call(gateway, BAD_KEY, {"x-forwarded-for": addresses}).status_code

    assert [status_from(f"198.51.100.{forged}, 203.0.113.9") for forged in range(3)] == [401, 401, 429]
    assert status_from("203.0.113.10") == 401


def test_password_guesses_sent_together_are_still_counted(start):
    gateway = start()
    for name in ("guessed", "colleague"):
        add_member(gateway, name, password=PASSWORD)
    guesses = at_once(12, lambda: log_in(gateway, "guessed", "wrong guess"))
    assert sorted(reply.status_code for reply in guesses) == [401] * 5 + [429] * 7
    assert log_in(gateway, "guessed").status_code == 429
    assert log_in(gateway, "colleague").status_code == 200
    rows = [gateway.row(row["request_id"]) for row in gateway.rows(2, log_type="audit", outcome="failure")]
    assert "wrong guess" not in str(rows) + gateway.output


def test_nodes_share_one_count_of_bad_keys_and_passwords(provider, postgres, tmp_path):
    with cluster(tmp_path, postgres.new_database(migrated=True), config_for(provider.url)) as nodes:
        for name in ("guessed", "colleague"):
            add_member(nodes[0], name, password=PASSWORD)
        turns = iter(nodes * 20)
        keys = at_once(20, lambda: CHAT.call(next(turns), BAD_KEY).status_code)
        assert sorted(keys) == [401] * 10 + [429] * 10
        passwords = at_once(12, lambda: log_in(next(turns), "guessed", "wrong guess").status_code)
        assert sorted(passwords) == [401] * 5 + [429] * 7
        assert [log_in(node, name).status_code for name in ("guessed", "colleague") for node in nodes] == [
            429,
            429,
            200,
            200,
        ]


def test_a_lockout_ends_and_covers_a_whole_ipv6_network():
    now = 0
    lockout = Lockout(2, count_seconds=60, lock_seconds=300, clock=lambda: now * 1_000_000)
    lockout.add_failure("2001:db8::1")
    now = 61
    lockout.add_failure("2001:db8::2")
    lockout.check("2001:db8::3")
    lockout.add_failure("2001:db8::3")
    now = 360
    with pytest.raises(Rejection):
        lockout.check("2001:db8::4")
    lockout.check("2001:db8:0:1::4")
    now = 361
    lockout.check("2001:db8::4")


@pytest.mark.parametrize(
    ("peer", "forwarded", "client"),
    [
        ("192.0.2.1", "203.0.113.9", "192.0.2.1"),
        ("10.0.0.1", "198.51.100.1, 203.0.113.9, 10.0.0.2", "203.0.113.9"),
        ("::ffff:10.0.0.1", "[2001:db8::1]:443", "2001:db8::1"),
        ("10.0.0.1", "203.0.113.9:5000", "203.0.113.9"),
        ("10.0.0.1", "<b>unknown</b>", "10.0.0.1"),
    ],
)
def test_only_a_trusted_proxy_names_the_client(peer, forwarded, client):
    assert find_client_ip(peer, forwarded, [ip_network("10.0.0.0/8")]) == client
