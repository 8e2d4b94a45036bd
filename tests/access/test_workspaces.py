"""Two workspaces have a key `ci` and a run `nightly`. An admin must say which one they mean."""

import hashlib
import itertools
import json

import pytest
from sqlalchemy import text

from counterfoil.access.secrets import hash_key
from counterfoil.core.clock import DAY_US, now_us
from counterfoil.store import migrations
from counterfoil.store.access.directory import read_access_snapshot
from counterfoil.store.database import Database, resolve_url
from counterfoil.store.jobs.rows import Lease, add_lease
from tests.support.gateway import ADMIN_KEY
from tests.support.people import PASSWORD, add_member, bearer, code_of
from tests.support.samples import CHAT, RESPONSES, response
from tests.support.sdk_records import sent
from tests.support.sinks import database_of

AMBIGUOUS = (409, "workspace_required")
numbers = itertools.count()


@pytest.fixture(scope="module")
def keys(any_gateway):
    for name in ("red", "blue"):
        any_gateway.http.post("/api/workspaces", json={"name": name}).raise_for_status()
        add_member(any_gateway, f"in-{name}", workspace=name)
    return {name: any_gateway.new_key("ci", member=f"in-{name}") for name in ("red", "blue")}


@pytest.fixture
def run(any_gateway, provider, keys):
    """The id of a run that both workspaces have, each with a call and an SDK record."""
    provider.script, run = CHAT.script, f"nightly-{next(numbers)}"
    for name, key in keys.items():
        record = sent(agent=f"of-{name}", event_metadata={"session_id": run})
        any_gateway.http.post("/v1/logs/batch", json=[record], headers=bearer(key)).raise_for_status()
        prompt = [{"role": "user", "content": f"of-{name}"}]
        any_gateway.row(CHAT.call(any_gateway, key, {"x-correlation-id": run}, messages=prompt))
    return run


def statuses(gateway, keys, run):
    return [CHAT.call(gateway, key, {"x-correlation-id": run}).status_code for key in keys.values()]


def test_a_bare_name_that_two_use_is_refused_and_changes_nothing(any_gateway, keys, run):
    http = any_gateway.http
    paths = ("/api/logs", "/api/logs/export", "/api/logs/usage-stats", "/api/ledger/bundle")
    replies = [http.get(path, params={"run": run}) for path in paths]
    replies += [http.get(path, params={"api_key": "ci"}) for path in paths[1:3]]
    replies += [http.post(f"/api/runs/{run}/stop"), http.post("/api/logs/erase", json={"run": run})]
    replies += [http.get("/api/api-keys/ci"), http.get("/api/api-keys/ci/usage"), http.delete("/api/api-keys/ci")]
    assert [code_of(reply) for reply in replies] == [AMBIGUOUS] * 11
    assert "`blue`, `red`" in replies[0].text
    assert statuses(any_gateway, keys, run) == [200, 200]


def test_the_commands_take_a_workspace(any_gateway, keys, run):
    gateway = any_gateway
    refused = gateway.run("export", "--run", run, "-o", "run.cfr")
    assert (refused.returncode > 0, "--workspace" in refused.stderr) == (True, True)
    for file in ("run.cfr", "run.bundle"):
        done = gateway.run("export", "--run", run, "--workspace", "red", "--bodies", "-o", file)
        assert done.returncode == 0, done.stderr
        exported = (gateway.folder / file).read_text()
        assert ("of-red" in exported, "of-blue" in exported) == (True, False)
    assert gateway.run("verify", "run.bundle").returncode == 0
    assert json.loads(gateway.run("erase", "--run", run, "--workspace", "red", "--json").stdout)["erased"] == 1
    [theirs] = gateway.rows(1, run=run, workspace="blue", log_type="endpoint")
    assert "of-blue" in str(gateway.row(theirs["request_id"])["request_body"])
    assert gateway.run("runs", "stop", run, "--workspace", "blue").returncode == 0
    assert gateway.run("keys", "update", "ci", "--workspace", "red", "--tags", "mine").returncode == 0
    assert statuses(gateway, keys, run) == [200, 403]
    assert [key["tags"] for key in gateway.http.get("/api/api-keys").json() if key["name"] == "ci"] == [["mine"], []]


def test_usage_keeps_the_two_runs_apart(any_gateway, run):
    groups = any_gateway.http.get("/api/logs/usage-stats", params={"group_by": "run,key"}).json()["groups"]
    assert {each["workspace"]: each["requests"] for each in groups if each["run"] == run} == {"red": 1, "blue": 1}


def test_a_stop_of_an_unused_id_holds_everywhere_until_each_workspace_is_resumed(any_gateway, provider, keys):
    provider.script = CHAT.script
    any_gateway.http.post("/api/runs/early/stop").raise_for_status()
    assert statuses(any_gateway, keys, "early") == [403, 403]
    any_gateway.http.delete("/api/runs/early/stop", params={"workspace": "red"}).raise_for_status()
    assert statuses(any_gateway, keys, "early") == [200, 403]


def test_a_stop_of_the_last_release_holds_in_every_workspace(start, provider, database_url, tmp_path):
    if database_url.startswith("sqlite"):
        database_url = f"sqlite:///{tmp_path}/old.db"
    old = Database(resolve_url(tmp_path, database_url, must_exist=False))
    with old.write() as connection:
        migrations.upgrade(connection, to="0003")
        connection.execute(text("INSERT INTO stopped_runs VALUES ('nightly', 1)"))
    old.close()
    gateway = start(database_url=database_url)
    gateway.http.post("/api/workspaces", json={"name": "red"})
    keys = {"default": None, "red": gateway.new_key("ci", member=add_member(gateway, "ann", workspace="red"))}
    assert statuses(gateway, keys, "nightly") == [403, 403]
    assert [stop["workspace"] for stop in gateway.http.get("/api/runs/stopped").json()] == [None]


def test_a_key_name_stays_unique_within_its_workspace(any_gateway, keys):
    http, taken = any_gateway.http, (409, "name_taken")
    assert code_of(http.post("/api/api-keys", json={"name": "ci", "member": "in-red"})) == taken
    assert code_of(http.patch("/api/members/in-red", json={"workspace": "blue"})) == taken


def test_a_refusal_gives_only_the_spend_that_the_caller_may_read(any_gateway, provider):
    gateway, provider.script = any_gateway, CHAT.script
    cap = {"budget_usd": 0.00002, "budget_period": "monthly", "budget_mode": "soft"}
    gateway.http.post("/api/workspaces", json={"name": "poor", **cap})
    shared = gateway.new_key("shared", member=add_member(gateway, "pat", workspace="poor"))
    own = gateway.new_key("own", **cap)
    by_workspace, by_key = ([CHAT.call(gateway, key) for _ in range(2)][1] for key in (shared, own))
    assert code_of(by_workspace) == code_of(by_key) == (429, "budget_exceeded")
    for message in (by_workspace.json()["error"]["message"], gateway.row(by_workspace)["error_message"]):
        assert message.startswith("The monthly budget for workspace `poor` is used up. It resets at 20")
        assert "$" not in message
    assert "$0.000027 is spent" in by_key.text


def test_the_remaining_budget_is_only_of_caps_that_the_caller_may_read(any_gateway, provider):
    gateway, provider.script = any_gateway, CHAT.script
    gateway.http.post("/api/workspaces", json={"name": "thrifty", "budget_usd": 1, "budget_mode": "soft"})
    add_member(gateway, "tess", workspace="thrifty")
    plain = gateway.new_key("plain", member="tess")
    capped = gateway.new_key("capped", member="tess", budget_usd=5, budget_mode="soft")
    assert "x-budget-remaining-usd" not in CHAT.call(gateway, plain).headers
    assert CHAT.call(gateway, capped).headers["x-budget-remaining-usd"] == "4.999973"


def test_runs_of_one_name_have_a_trace_each(any_gateway, provider, keys):
    provider.script, named = CHAT.script, {"x-correlation-id": "traced"}
    for key, seed in ((keys["red"], "red/traced"), (keys["blue"], "blue/traced"), (ADMIN_KEY, "traced")):
        reply = CHAT.call(any_gateway, key, named)
        expected = hashlib.sha256(seed.encode()).hexdigest()[:32]
        assert reply.headers["x-trace-id"] == any_gateway.row(reply)["trace_id"] == expected
    assert CHAT.call(any_gateway, keys["red"], named | {"x-trace-id": "a" * 32}).headers["x-trace-id"] == "a" * 32


def test_opening_another_members_call_or_run_is_audited(start, provider):
    gateway, provider.script = start(), CHAT.script
    key = gateway.new_key("hers", member=add_member(gateway, "dana"))
    hers, own = CHAT.call(gateway, key, {"x-correlation-id": "her-run"}), CHAT.call(gateway)
    add_member(gateway, "audrey", role="auditor", password=PASSWORD)
    gateway.row(own), gateway.row(hers), gateway.row(hers)
    her_id = hers.headers["x-request-id"]
    gateway.http.get(f"/api/logs/{her_id}", headers=bearer(key)).raise_for_status()
    gateway.http.post("/login", data={"name": "audrey", "password": PASSWORD})  # the pages use only this cookie
    for page in (f"/logs/call?id={her_id}", f"/logs/download?id={her_id}&part=request", "/runs/view?id=her-run"):
        gateway.http.get(page).raise_for_status()
    gateway.http.get("/api/ledger/checkpoint")  # which waits for the journal
    rows = gateway.http.get("/api/logs?log_type=audit").json()["items"]
    reads = [
        (row["user_identity"], row["log_metadata"]["operation"], row["resource_id"])
        for row in reversed(rows)
        if row["event_type"] == "data_access"
    ]
    by_auditor = [("audrey", "call.read", her_id)] * 2 + [("audrey", "run.read", "her-run")]
    assert reads == [("admin", "call.read", her_id), *by_auditor]


def test_a_trial_reaches_only_the_responses_that_it_stored(start, provider, database_url):
    gateway = start(database_url=database_url)
    makers = {"submitter": gateway.new_key("submitter"), "trial-1": "made-up-lease-1", "trial-2": "made-up-lease-2"}
    database = database_of(gateway)
    with database.write() as connection:
        [key] = [key for key in read_access_snapshot(connection).keys.values() if key.name == "submitter"]
        for trial in ("trial-1", "trial-2"):
            lease = Lease(hash_key(makers[trial]), key.id, "job", trial, "run", None, None, now_us() + DAY_US)
            add_lease(connection, lease)
    database.close()
    gateway.new_key("refresh")
    for name, key in makers.items():
        provider.replies(response(f"resp_{name}"))
        gateway.row(RESPONSES.call(gateway, key))
    provider.replies(response("resp_next"))
    for _ in ("at once", "after a restart"):
        for user, maker in itertools.product(makers, makers):
            fetched = gateway.http.get(f"/v1/responses/resp_{maker}", headers=bearer(makers[user]))
            continued = RESPONSES.call(gateway, makers[user], previous_response_id=f"resp_{maker}")
            assert fetched.status_code == continued.status_code == (200 if user in (maker, "submitter") else 404)
        gateway.stop()
        gateway.start()
