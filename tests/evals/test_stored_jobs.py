"""Reports on a server's jobs that need no sandbox."""

import json

from tests.support.evals import write_job
from tests.support.runs import AGENT_RUNS, EXTERNAL_JOBS


def test_a_rerun_of_a_rerun_belongs_to_the_original_job(start, database_url):
    http = start(extra="[runs]\nserve_runs_jobs = false", database_url=database_url).http
    original = latest = http.post(AGENT_RUNS, json={"instruction": "Wait.", "model": "gpt-4o"}).json()
    http.post(AGENT_RUNS, json={"instruction": "Another job.", "model": "gpt-4o"}).raise_for_status()
    for _ in range(2):
        http.post(f"{latest['status_url']}/cancel").raise_for_status()
        assert http.get(f"{original['status_url']}/trials").json()["is_finished"]
        latest = http.post(f"{latest['status_url']}/rerun").raise_for_status().json()

    found = http.get(f"{original['status_url']}/trials").json()

    assert not found["is_finished"]
    assert [warning.split()[0] for warning in found["warnings"]] == [latest["job_id"]]


def test_an_imported_job_has_the_same_figures_as_its_directory(gateway, tmp_path):
    write_job(tmp_path, {"a": [1, 0], "b": [0.5, "SandboxBuildFailedError"]})
    write_job(tmp_path, {"a": [1]}, model="other", cost=None)
    job = gateway.http.post(EXTERNAL_JOBS, json={"harbor_job_id": "1", "task_slug": "set", "origin": "import"}).json()
    for path in tmp_path.glob("*/result.json"):
        body = {"trial_name": path.parent.name, "files": {path.name: path.read_text()}}
        gateway.http.post(f"{EXTERNAL_JOBS}/{job['job_id']}/results", json=body).raise_for_status()

    def report(*args):
        return gateway.run("runs", "report", *args, "--json", "--fail-under", "0.5")

    assert "has not run to its end" in json.loads(report(job["job_id"], "--url", gateway.url).stdout)["failed_gates"][0]
    gateway.http.post(f"{EXTERNAL_JOBS}/{job['job_id']}/finish").raise_for_status()
    stored, local = report(job["job_id"], "--url", gateway.url), report(str(tmp_path))

    assert (stored.returncode, local.returncode) == (0, 0)
    assert json.loads(stored.stdout)["agents"] == json.loads(local.stdout)["agents"]
    assert [agent["cost_usd"] for agent in json.loads(stored.stdout)["agents"]] == [1, None]
