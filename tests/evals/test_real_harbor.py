"""Reports against the real Harbor: its own figures, its error policies, and a job of our queue with its rerun."""

import json
import random
import subprocess
from pathlib import Path

import pytest

from counterfoil.evals.harbor import read_directories
from counterfoil.evals.report import build_report
from counterfoil.evals.trial import EvalTrial, Failure, classify, merge_reruns
from tests.support.harbor import harbor_env, write_task
from tests.support.runs import NOP, ORACLE, ended, packed, submit, upload

POLICIES = """
import json
from harbor.models.trial.error_policy import ERROR_POLICIES
print(json.dumps({name: policy.has_valid_reward for name, policy in ERROR_POLICIES.items()}))
"""


def harbor_python(*args, **options):
    python = Path(harbor_env()["COUNTERFOIL_HARBOR"], "bin/python")
    return subprocess.run([python, *args], capture_output=True, text=True, timeout=300, **options)


def test_every_error_that_harbor_knows_is_classified_as_it_does():
    policies = json.loads(harbor_python("-c", POLICIES, env={}).stdout)

    assert len(policies) > 50
    assert {name: classify(name, has_reward=True).fault == "agent" for name in policies} == policies


def test_means_and_pass_at_k_agree_with_harbors_own(tmp_path):
    rng = random.Random(3)
    for number in range(4):
        # Each attempt takes the next reward. One attempt at each task leaves none, and so is not scored.
        rewards = tmp_path / f"rewards-{number}"
        rewards.write_text("\n".join(["none", *(str(rng.randint(0, 1)) for _ in range(4))]) + "\n")
        write_task(tmp_path / f"tasks/task-{number}", files={"environment/Dockerfile": "", "rewards": str(rewards)})
    env = {"HOME": str(tmp_path), "PYTHONPATH": str(Path(__file__).parent), "HARBOR_TELEMETRY": "0"}
    env |= {"LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    options = "-p", "tasks", "-a", "nop", "-e", "scripted_environment:Scripted", "-k", "5", "--job-name", "job", "-y"
    done = harbor_python("-c", "from harbor.cli.main import app; app()", "run", *options, env=env, cwd=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    [theirs] = json.loads((tmp_path / "jobs/job/result.json").read_text())["stats"]["evals"].values()

    report = build_report(read_directories([tmp_path / "jobs/job"]), ks=[2, 4])

    [ours] = report.agents
    assert (ours.trials, ours.scored, ours.infrastructure_errors, report.missing_trials) == (20, 16, 4, 0)
    assert 0 < ours.mean_reward == pytest.approx(theirs["metrics"][0]["mean"]) != 1
    assert ours.pass_at == pytest.approx(theirs["pass_at_k"])


def test_a_rerun_replaces_only_a_trial_that_has_no_score():
    def run(task, reward):
        if reward is None:
            return EvalTrial(task=task, agent="a", failure=Failure("WorkerLost", "infrastructure"), cost=10**12)
        return EvalTrial(task=task, agent="a", rewards={"reward": reward}, is_scored=True, cost=10**12)

    jobs = [run("lost", None), run("zero", 0)], [run("lost", None), run("zero", 1)], [run("lost", 1)]
    [agent] = build_report(merge_reruns(jobs)).agents

    assert (agent.trials, agent.mean_reward, agent.infrastructure_errors, agent.cost_usd) == (2, 0.5, 0, 5)


def test_a_job_on_a_server_is_reported_with_its_reruns(start, tmp_path):
    server = start(env=harbor_env())
    write_task(tmp_path / "suite/sums")
    job = submit(server, upload(server, packed(tmp_path / "suite")), ORACLE, NOP, n_concurrent=2)

    def report(*args):
        done = server.run("runs", "report", *args, "--json", "--url", server.url)
        return done.returncode, json.loads(done.stdout)

    server.http.post(f"{job['status_url']}/cancel").raise_for_status()
    assert ended(server, job)["status"] == "cancelled"
    rerun = server.http.post(f"{job['status_url']}/rerun").raise_for_status().json()
    ended(server, rerun)

    code, result = report(job["job_id"], "--fail-under", "0.5")
    assert code == 1
    assert [(a["agent"], a["trials"], a["mean_reward"], a["cost_usd"], a["cost_source"]) for a in result["agents"]] == [
        ("a", 1, 1, 0, "metered"),
        ("b", 1, 0, 0, "metered"),
    ]
    assert result["failed_gates"] == ["b: the mean reward of 0 is under 0.5."]
    assert report(rerun["job_id"], job["job_id"])[1]["agents"] == result["agents"]

    assert server.run("export", "--run", rerun["job_id"], "-o", tmp_path / "job.bundle").returncode == 0
    proved = server.run("verify", tmp_path / "job.bundle").stdout
    assert f"Scores:\n\n{server.run('runs', 'report', job['job_id'], '--url', server.url).stdout}" in proved
