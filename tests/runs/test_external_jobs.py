"""The routes for jobs that a user's own Harbor runs, over plain HTTP."""

import json
from contextlib import closing

import pytest

from counterfoil.runs.lease import LEASE_US
from tests.conftest import DATABASES
from tests.support.budgets import MODELS, dime, spend_of, statuses, unique, uses_its_limit
from tests.support.external_jobs import Job
from tests.support.gateway import Gateway, config_for, eventually
from tests.support.ledger import by_hand
from tests.support.openapi import check_in_passing
from tests.support.people import add_member, code_of
from tests.support.runs import downloaded, frames, harbor_result
from tests.support.sinks import database_of


@pytest.fixture(scope="module", params=DATABASES)
def gateway(request, provider_server, tmp_path_factory):
    """Harbor is not installed on it."""
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    config = config_for(provider_server.url, MODELS)
    with Gateway(tmp_path_factory.mktemp("external"), config, env={"COUNTERFOIL_DATABASE_URL": url}) as running:
        running.http.event_hooks["response"].append(check_in_passing)
        yield running


@pytest.fixture(autouse=True)
def dimes(provider):
    provider.script = uses_its_limit


def verdict(gateway):
    checked = gateway.run("verify")
    return checked.returncode, checked.stdout + checked.stderr


def test_a_job_has_the_rewards_of_harbor_and_the_cost_of_the_gateway(gateway, tmp_path):
    job = Job(gateway)
    key = job.lease("sort__a")
    assert statuses(2, lambda: dime(gateway, key)) == [200, 200]
    trajectory = json.dumps({"steps": [{"message": f"keys {key} and {job.key}"}]})
    trial = job.report("sort__a", {"agent/trajectory.json": trajectory}, reward=1, cost=99)
    assert (trial["reward"], trial["usage"]["cost_usd"], trial["claimed_cost_usd"]) == (1, 0.2, None)
    assert dime(gateway, key).status_code == 401
    ended = job.finish()
    assert (ended["status"], ended["origin"], ended["usage"]["cost_usd"]) == ("succeeded", "plugin", 0.2)
    assert job.finish() == ended
    files = downloaded(gateway, ended, tmp_path)
    stored = (files / "trial-1/agent/trajectory.json").read_text()
    assert json.loads(stored)["steps"][0]["message"].startswith("keys ")
    assert key not in stored
    assert job.key not in stored
    assert gateway.run("verify", files).returncode == 0
    assert code_of(gateway.http.post(f"{ended['status_url']}/rerun")) == (409, "job_external")


def test_a_retry_shares_its_trial_s_cap_and_trials_share_the_job_s(gateway):
    job = Job(gateway, budget_usd=0.3, trial_budget_usd=0.2)
    first = job.lease("sort__a")
    assert dime(gateway, first).status_code == 200
    assert job.report("sort__a", error="RateLimitError")["fault"] == "infrastructure"
    retry = job.lease("sort__a")
    assert statuses(2, lambda: dime(gateway, retry)) == [200, 429]
    for name, expected in [("sort__b", [200, 429]), ("sort__c", [429, 429])]:
        key = job.lease(name)
        assert statuses(2, lambda key=key: dime(gateway, key)) == expected
    for name, reward in [("sort__a", 1), ("sort__b", 0), ("sort__c", None)]:
        trial = job.report(name, reward=reward, error="RateLimitError")
        assert (trial["error_type"], trial["fault"], trial["reward"]) == ("BudgetExceeded", "agent", reward or 0)
        assert code_of(job.start(name)) == (409, "trial_ended")
    [agent] = job.finish()["result"]["agents"]
    assert (agent["trials"], agent["stopped_by_budget"], agent["mean_reward"]) == (3, 3, 1 / 3)


def test_a_trial_s_key_is_under_the_caller_s_own_limits(gateway):
    name = unique("ci")
    own = gateway.new_key(name, budget_usd=0.1, allowed_models=["dime"])
    assert code_of(Job(gateway, own, models=["openai/gratis"]).opened) == (403, "model_not_allowed")
    job = Job(gateway, own, budget_usd=50, models=["openai/dime"])
    key = job.lease("sort__a")
    assert dime(gateway, key, model="gratis").status_code == 403
    assert statuses(2, lambda: dime(gateway, key)) == [200, 429]
    assert spend_of(gateway, name, 1)["total_requests"] >= 1
    assert Job(gateway, key).opened.status_code == 403
    gateway.http.delete(f"/api/api-keys/{name}").raise_for_status()
    assert dime(gateway, key).status_code == 401


def test_only_the_key_that_opened_a_job_adds_to_it(gateway):
    job, workspace = Job(gateway), unique("other")
    gateway.http.post("/api/workspaces", json={"name": workspace})
    stranger = gateway.new_key(unique("key"), member=add_member(gateway, unique("dana"), workspace=workspace))
    assert Job(gateway, stranger, job.harbor_id).id != job.id
    job.key = stranger
    replies = [job.start("a"), job.post("heartbeat"), job.post("finish")]
    replies.append(job.post("results", trial_name="a", files={"result.json": json.dumps(harbor_result("a"))}))
    assert list(map(code_of, replies)) == [(404, "job_not_found")] * 4


def test_the_gateway_s_records_decide_whether_a_trial_was_metered_or_capped(gateway):
    job = Job(gateway)
    job.lease("sort__a")
    trial = job.report("sort__a", reward=1, cost=3)
    assert (trial["error_type"], trial["fault"], trial["reward"]) == ("NotMetered", "infrastructure", None)
    dime(gateway, job.lease("sort__b"))
    assert not job.report("sort__b", reward=0, error="BudgetExceeded")["stopped_by_budget"]


def test_a_resumed_job_keeps_its_id_its_cap_and_its_proof(gateway, tmp_path):
    job = Job(gateway, budget_usd=0.2)
    dime(gateway, job.lease("sort__a"))
    job.report("sort__a", reward=1)
    job.finish()
    resumed = Job(gateway, job.key, job.harbor_id)
    assert (resumed.id, resumed.opened.json()["reported_trials"]) == (job.id, ["sort__a"])
    assert verdict(gateway)[0] == 0
    key = resumed.lease("sort__b")
    assert statuses(2, lambda: dime(gateway, key)) == [200, 429]
    assert resumed.report("sort__a", reward=0, finished="2026-12-02T00:00:00Z")["reward"] == 1
    resumed.report("sort__b", reward=0)
    ended = resumed.finish()
    assert [frame.event for frame in frames(gateway, ended)].count("done") == 1
    assert gateway.run("verify", downloaded(gateway, ended, tmp_path)).returncode == 0
    assert verdict(gateway)[0] == 0


def test_an_abandoned_or_cancelled_job_ends_by_itself(gateway):
    abandoned, cancelled, alive = jobs = [Job(gateway) for _ in range(3)]
    keys = [job.lease("sort__a") for job in jobs]
    alive.post("heartbeat").raise_for_status()
    with closing(database_of(gateway)) as database:
        by_hand(database, f"UPDATE jobs SET heartbeat_us = heartbeat_us - {LEASE_US} WHERE id = '{abandoned.id}'")
    gateway.http.post(f"{cancelled.status()['status_url']}/cancel").raise_for_status()
    eventually(lambda: abandoned.status()["finished_at"] and cancelled.status()["finished_at"])
    assert [job.status()["status"] for job in jobs] == ["failed", "cancelled", "running"]
    assert "sent nothing for 10 minutes" in abandoned.status()["error"]
    assert abandoned.status()["result"]["agents"][0]["mean_reward"] is None
    assert [dime(gateway, key).status_code for key in keys] == [401, 401, 200]
    assert code_of(cancelled.start("sort__b")) == (409, "job_cancelled")


def test_an_interrupted_job_passes_no_gate(gateway):
    job = Job(gateway)
    job.report("sort__a", reward=1)
    assert job.post("finish?interrupted=true").json()["status"] == "failed"
    gated = gateway.run("runs", "report", job.id, "--fail-under", "0.5", env={"COUNTERFOIL_URL": gateway.url})
    assert gated.returncode == 1, gated.stderr


def test_an_agent_with_two_models_has_two_names(gateway):
    job = Job(gateway)
    job.start("sort__a")
    job.start("sort__b", "openai/gratis")
    names = [(trial["name"], trial["attempt"]) for trial in job.status()["result"]["trials"]]
    assert names == [("terminus-2:openai/dime", 1), ("terminus-2:openai/gratis", 1)]


@pytest.mark.parametrize("files", [{}, {"result.json": "{"}, {"result.json": "{}"}, {"agent/../../x.json": "{}"}])
def test_a_bad_report_is_refused_and_stores_nothing(gateway, files):
    job = Job(gateway)
    assert code_of(job.post("results", trial_name="a", files=files)) == (422, "invalid_request")
    assert job.status()["result"] is None


def test_a_job_that_is_reopened_behind_the_ledger_s_back_is_found(start):
    gateway = start()
    job = Job(gateway)
    job.finish()
    Job(gateway, job.key, job.harbor_id).finish()
    with closing(database_of(gateway)) as database:
        by_hand(database, "DELETE FROM job_results", "UPDATE jobs SET status = 'running', finished_us = NULL")
    status, output = verdict(gateway)
    assert status == 1
    assert f"the result of the job {job.id} is gone" in output
