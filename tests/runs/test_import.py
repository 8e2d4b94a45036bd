"""`counterfoil runs import`, against a real server."""

import json
import shutil
import uuid

import pytest
from counterfoil_sdk.harbor.job import RECEIPT, ServerJob

from tests.support.budgets import unique
from tests.support.evals import write_trial
from tests.support.external_jobs import Job
from tests.support.people import bearer
from tests.support.runs import JOBS, harbor_result

SECRET = "sk-proj-" + "Zk3" * 16


@pytest.fixture
def key(gateway):
    return gateway.new_key(unique("ci"))


@pytest.fixture
def imported(gateway, key):
    def run(*directories, key=key):
        env = {"COUNTERFOIL_URL": gateway.url, "COUNTERFOIL_API_KEY": key}
        done = gateway.run("runs", "import", *directories, "--json", env=env)
        assert done.returncode == 0, done.stderr
        return [json.loads(line) for line in done.stdout.splitlines()], done.stderr

    return run


def write_job(folder, *results):
    for result in results:
        (folder / result["trial_name"] / "agent").mkdir(parents=True)
        (folder / result["trial_name"] / "result.json").write_text(json.dumps(result))
    if not (folder / "result.json").exists():
        (folder / "result.json").write_text(json.dumps({"id": str(uuid.uuid4()), "n_total_trials": len(results)}))
    return folder


def status_of(gateway, job):
    return gateway.http.get(f"{JOBS}/{job['job_id']}").json()


def test_an_imported_cost_is_a_claim_and_never_spend(gateway, key, imported, tmp_path):
    results = [harbor_result("a__1", 1, cost=2.5), harbor_result("a__2", 0, "AgentTimeoutError", 0.25)]
    results.append(harbor_result("b__1", 0, "RateLimitError"))
    [job], _ = imported(write_job(tmp_path / "nightly", *results))
    status = status_of(gateway, job)
    assert (job["trials"], status["status"], status["origin"], status["task_slug"]) == (
        3,
        "succeeded",
        "import",
        "nightly",
    )
    assert (status["claimed_cost_usd"], status["usage"]["cost_usd"]) == (2.75, 0)
    assert [trial["claimed_cost_usd"] for trial in status["result"]["trials"]] == [2.5, 0.25, None]
    [agent] = status["result"]["agents"]
    assert (agent["mean_reward"], agent["scored"], agent["infrastructure_errors"]) == (0.5, 2, 1)
    [spend] = gateway.http.get("/api/api-keys/spend/summary", headers=bearer(key)).json()
    assert spend["total_requests"] == 0


def test_importing_again_adds_only_what_is_new(gateway, imported, tmp_path):
    folder = write_job(tmp_path / "nightly", harbor_result("a__1", 1))
    [job], _ = imported(folder)
    before = status_of(gateway, job)
    moved = shutil.move(folder, tmp_path / "moved")
    assert imported(moved, moved / "a__1")[0] == [job]
    assert imported(moved, key=gateway.env["COUNTERFOIL_ADMIN_KEY"])[0] == [job]
    assert status_of(gateway, job) == before
    write_job(moved, harbor_result("a__2", 0))
    write_job(tmp_path / "other", harbor_result("a__1", 1))
    [grown, other], _ = imported(tmp_path)
    assert (grown, other["trials"]) == (job | {"trials": 2}, 1)
    assert other["job_id"] != job["job_id"]
    assert status_of(gateway, job)["status"] == "succeeded"
    assert gateway.run("verify").returncode == 0


def test_an_imported_job_has_the_figures_of_its_directory(gateway, imported, tmp_path):
    steps = [{"agent_result": {"cost_usd": cost}} for cost in (0.25, None)]
    write_trial(tmp_path, "a", 1, cost=1)
    write_trial(tmp_path, "a", 0.5, cost=None)
    write_trial(tmp_path, "b", 1, agent_result=None, step_results=steps)
    write_trial(tmp_path, "b", None, cost=2, error="AgentTimeoutError")
    write_trial(tmp_path, "b", None, cost=4)
    [job], _ = imported(tmp_path)
    [local], [stored] = (
        json.loads(gateway.run("runs", "report", source, "--json", env={"COUNTERFOIL_URL": gateway.url}).stdout)[
            "agents"
        ]
        for source in (tmp_path, job["job_id"])
    )
    for agent in (local, stored):
        assert (agent["cost_usd"], agent["cost_per_solved_usd"], agent["unknown_cost_trials"]) == (7.25, 7, 2)
        faults = {each["cause"]: each["fault"] for each in agent.pop("failures")}
        assert faults == {"AgentTimeoutError": "agent", "NoReward": "infrastructure"}
    assert local == stored
    for agent in (local, *status_of(gateway, job)["result"]["agents"]):
        assert (agent["mean_reward"], agent["scored"], agent["infrastructure_errors"]) == (0.875, 3, 1)


def test_a_trial_that_ran_without_the_plug_in_s_key_is_not_free(gateway):
    job = Job(gateway)
    job.lease("unbuilt__1")
    assert not job.report("unbuilt__1", error="SandboxBuildFailedError")["cost_unknown"]
    assert job.report("copied__1", reward=1)["cost_unknown"]
    oracle = harbor_result("solved__1", 1) | {"agent_info": {"name": "oracle"}}
    job.report("solved__1", {"result.json": json.dumps(oracle)})
    trials = gateway.http.get(f"{JOBS}/{job.id}/trials").json()["trials"]
    assert {each["task"]: each["cost_picodollars"] for each in trials} == {"unbuilt": 0, "copied": None, "solved": 0}


def test_the_plug_in_saves_no_metered_cost_for_a_trial_that_it_did_not_meter(gateway, key, tmp_path, monkeypatch):
    monkeypatch.setenv("COUNTERFOIL_URL", gateway.url)
    monkeypatch.setenv("COUNTERFOIL_API_KEY", key)
    results = [harbor_result("leased__1"), harbor_result("claimed__1", 1, cost=2), harbor_result("unknown__1", 1)]
    folder, job = write_job(tmp_path, *results), ServerJob()
    job.open({"harbor_job_id": unique("h"), "task_slug": "nightly"})
    job.lease_key("leased__1", "terminus-2", "openai/dime")
    for result in results:
        job.report(folder / result["trial_name"])
    job.finish()
    assert [path.parent.name for path in folder.glob(f"*/{RECEIPT}")] == ["leased__1"]


def test_a_later_import_counts_the_trials_that_are_now_missing(gateway, imported, tmp_path):
    folder = write_job(tmp_path / "job", harbor_result("a__1", 1))
    [job], _ = imported(folder)
    (folder / "a__2/agent").mkdir(parents=True)
    assert imported(folder)[0] == [job]
    stored = gateway.http.get(f"{JOBS}/{job['job_id']}/trials").json()
    assert (stored["missing"], stored["is_finished"]) == (1, True)


def test_damage_is_named_and_skipped(gateway, imported, tmp_path):
    folder = write_job(tmp_path / "job", *(harbor_result(f"a__{number}", 1) for number in range(4)))
    (folder / "result.json").unlink()
    (folder / "a__0/result.json").write_text('{"task_name": "a", ')
    (folder / "a__1/result.json").unlink()
    (folder / "a__2/agent/trajectory.json").write_text("{")
    (folder / "a__3/result.json").write_text(json.dumps(harbor_result("a__3", 1)), encoding="utf-16")
    [job], errors = imported(folder)
    assert job["trials"] == 2
    assert gateway.http.get(f"{JOBS}/{job['job_id']}/trials").json()["missing"] == 2
    assert [name for name in ("a__0", "a__1", "a__2/agent/trajectory.json", "a__3") if name not in errors] == ["a__3"]


def test_trajectories_are_kept_with_their_secrets_masked(gateway, imported, tmp_path):
    folder = write_job(tmp_path / "job", harbor_result("a__1", 1))
    steps = [{"step_id": 1, "source": "agent", "message": f"I found {SECRET} there", "metrics": {"prompt_tokens": 9}}]
    first = {"schema_version": "ATIF-v1.0", "steps": steps, "continued_trajectory_ref": "part-2.json"}
    (folder / "a__1/agent/trajectory.json").write_text(json.dumps(first, indent=2))
    (folder / "a__1/agent/part-2.json").write_text('{"steps": [], "continued_trajectory_ref": "trajectory.json"}')
    (tmp_path / "private.json").write_text("{}")
    (folder / "a__1/agent/trajectory.link.json").symlink_to(tmp_path / "private.json")
    [job], errors = imported(folder)
    assert "trajectory.link.json: it is a link" in errors
    artifacts = status_of(gateway, job)["artifacts_url"]
    paths = [file["path"] for file in gateway.http.get(artifacts).json()["files"] if "/" in file["path"]]
    assert paths == ["trial-1/agent/part-2.json", "trial-1/agent/trajectory.json", "trial-1/result.json"]
    [step] = gateway.http.get(f"{artifacts}/{paths[1]}").json()["steps"]
    assert (step["message"][:8], step["metrics"]) == ("I found ", {"prompt_tokens": 9})
    assert SECRET not in step["message"]


def test_a_directory_with_no_trials_is_an_error(gateway, tmp_path):
    done = gateway.run("runs", "import", tmp_path, env={"COUNTERFOIL_URL": gateway.url})
    assert (done.returncode, "holds no Harbor trials" in done.stderr) == (2, True)
