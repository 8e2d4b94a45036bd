import pytest

from counterfoil.access.secrets import hash_key
from counterfoil.core.clock import DAY_US, now_us
from counterfoil.store.access.directory import read_access_snapshot
from counterfoil.store.database import open_database
from counterfoil.store.jobs.rows import Lease, add_lease
from tests.mcp.rig import Caller, messages, refusal
from tests.support.budgets import dime, unique, uses_its_limit
from tests.support.people import add_member, logged_in


def test_a_key_reaches_only_its_servers_and_repeated_refusals_share_a_row(hub):
    caller = Caller(hub, "plain", allowed_mcp_servers=["time"])
    assert {refusal(caller.call(text="private")) for _ in range(3)} == {(403, "mcp_server_not_allowed")}
    hub.row(Caller(hub, "nowhere").call())
    [row] = caller.rows(1)
    assert (row["log_type"], row["log_metadata"]["rejected"], row["log_metadata"]["mcp_arguments"]) == (
        "mcp",
        True,
        None,
    )
    assert refusal(Caller(hub, "nowhere", caller.key).call()) == (403, "mcp_server_not_allowed")


def test_tools_and_models_share_a_rate_limit(hub, provider):
    provider.script = uses_its_limit
    caller = Caller(hub, "plain", rate_limit_rpm=3).initialize()
    assert dime(hub, caller.key).is_success and caller.call().is_success
    refused = caller.call()
    assert refusal(refused) == (429, "rate_limit_exceeded") and "retry-after" in refused.headers
    assert dime(hub, caller.key).status_code == 429
    assert hub.http.delete(caller.path, headers=caller.headers).is_success


def test_a_used_up_budget_refuses(hub, provider):
    provider.script = uses_its_limit
    caller = Caller(hub, "plain", budget_usd=0.1)
    assert caller.call().is_success and dime(hub, caller.key).is_success
    assert refusal(caller.call()) == (429, "budget_exceeded")


def test_auditors_logins_and_strangers_are_refused(hub):
    auditor = Caller(hub, "plain", member=add_member(hub, unique("auditor"), role="auditor"))
    assert refusal(auditor.call()) == (403, "permission_denied")
    assert refusal(auditor.call(headers=logged_in(hub, unique("member")))) == (403, "permission_denied")
    reply = Caller(hub, "plain", "no-such-key").call(headers={"mcp-param-city": "Timbuktu"})
    assert refusal(reply) == (401, "invalid_api_key")
    assert hub.row(reply)["request_headers"]["mcp-param-city"] == "***"


@pytest.mark.parametrize(("kind", "code"), [("api-keys", "key_disabled"), ("runs", "run_stopped")])
def test_a_stop_cuts_open_streams(hub, kind, code):
    caller = Caller(hub, "plain").initialize()
    with caller.stream() as standing, caller.holding() as (reply, rest):
        hub.http.post(f"/api/{kind}/{caller.name}/stop").raise_for_status()
        assert [message["error"]["data"]["code"] for message in rest] == [code]
        assert list(messages(standing)) == []
    assert hub.row(reply)["log_metadata"]["error_code"] == code
    row = hub.row(caller.call())
    assert (row["log_type"], row["log_metadata"]["error_code"]) == ("mcp", code)


def test_rotating_a_key_cuts_its_open_streams(hub):
    caller = Caller(hub, "plain").initialize()
    with caller.stream() as standing, caller.holding() as (_, rest):
        hub.http.post(f"/api/api-keys/{caller.name}/rotate").raise_for_status()
        assert [message["error"]["data"]["code"] for message in rest] == ["key_revoked"]
        assert list(messages(standing)) == []


def test_a_trial_has_its_submitters_servers_and_not_its_sessions(hub):
    submitter, token = Caller(hub, "plain", allowed_mcp_servers=["plain"]).initialize(), unique("lease")
    database = open_database(hub.data_dir, None, create=False)
    with database.write() as connection:
        [key] = [key for key in read_access_snapshot(connection).keys.values() if key.name == submitter.name]
        add_lease(connection, Lease(hash_key(token), key.id, "job", "trial", "its-run", None, None, now_us() + DAY_US))
    database.close()
    hub.new_key(unique("refresh"))

    trial = Caller(hub, "plain", token)
    row = hub.row(trial.call())
    assert (row["outcome"], row["correlation_id"], row["auth_method"]) == ("success", "its-run", "lease")
    assert refusal(Caller(hub, "old", token).call()) == (403, "mcp_server_not_allowed")
    assert trial.call(headers={"mcp-session-id": submitter.headers["mcp-session-id"]}).status_code == 404


def test_only_an_allowed_origin_is_served(hub):
    caller = Caller(hub, "plain")
    for origin in ("https://other.example", hub.url, "null"):
        assert refusal(caller.call(headers={"origin": origin})) == (403, "origin_not_allowed")
    reply = caller.call(headers={"origin": "https://app.example"})
    assert reply.is_success and "mcp-session-id" in reply.headers["access-control-expose-headers"]


def test_a_bad_message_is_refused_with_its_cause(hub):
    cases = [
        (b"", "not valid JSON"),
        (b"7", "must be a JSON object"),
        (b"{}", "must be a JSON-RPC message"),
        (b'[{"id":1,"method":"ping"}]', "is a batch"),
        (b'{"method":"tools/call"}', "needs an id"),
        (b'{"id":true,"method":"ping"}', "needs an id"),
        (b'{"id":1,"method":"tools/call","method":"ping"}', "repeats the name"),
        (b'{"id":1,"method":"tools/call","params":{"name":"a","name":"b"}}', "repeats the name"),
        (b'{"id":1,"method":"a","params":' + b"[" * 90_000, "nested too deeply"),
        (b'{"id":"\\ud800","method":"\\u0000\\ud800","params":[]}', "Mcp-Session-Id"),
        (b'{"id":1,"method":"tools/call","params":{"name":"\\u0000\\ud800"}}', "Mcp-Session-Id"),
    ]
    caller = Caller(hub, "plain")
    replies = [hub.http.post(caller.path, content=body, headers=caller.headers) for body, _ in cases]
    for (_, cause), reply, row in zip(cases, replies, caller.rows(len(cases)), strict=True):
        assert reply.status_code == 400 and cause in reply.json()["error"]["message"] == row["error_message"]
