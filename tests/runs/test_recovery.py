"""Servers and workers that stop in the middle of a job."""

import signal
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import psutil
import pytest

from counterfoil.access.secrets import new_key
from counterfoil.runs.dispatcher import requeue
from counterfoil.runs.errors import JobHandoff
from counterfoil.runs.lease import JobLease
from counterfoil.runs.publishing import ArtifactPublisher
from counterfoil.store.jobs.rows import TrialRow, add_job
from tests.support import launcher
from tests.support.codex import calls, tool_results, turn
from tests.support.gateway import eventually
from tests.support.harbor import harbor_env, lent, write_task
from tests.support.provider import Provider
from tests.support.runs import ORACLE, downloaded, frames, frames_until, packed, status, submit, upload

SETTINGS = '[runs]\nworker_timeout_seconds = 2\nallow_archive_hosts = ["127.0.0.1"]\n'


@contextmanager
def worker(gateway):
    """It has no provider's key."""
    env = {name: value for name, value in gateway.env.items() if name != "MOCK_KEY"}
    with (gateway.folder / "worker.log").open("ab") as output:
        process = launcher.launch(["worker"], gateway.folder, env, output)
    try:
        yield process
    finally:
        process.kill()
        process.wait(10)


def test_a_killed_workers_job_goes_on_elsewhere_and_spends_nothing_twice(start, provider, postgres, tmp_path):
    extra = f"{SETTINGS}serve_runs_jobs = false\n{lent('codex')}"
    gateway = start(extra=extra, env=harbor_env(), database_url=postgres.new_database())
    provider.script = lambda exchange: (
        exchange.wait_for_hang_up()
        if tool_results(exchange)
        else exchange.stream(turn(calls("exec_command", cmd="true")))
    )
    spender = {"name": "spender", "harbor_agent": "codex", "model": "scripted"}
    job = submit(gateway, upload(gateway, packed(write_task(tmp_path / "task"))), spender, ORACLE)
    with worker(gateway) as first:
        eventually(lambda: len(provider.received) == 2, timeout=90)
        children = psutil.Process(first.pid).children(recursive=True)
    assert children
    eventually(lambda: not any(map(is_alive, children)))
    (next(gateway.data_dir.rglob("trial-1-*")) / "printed.txt").write_text(f"KEY={new_key()}\n")

    stream = frames(gateway, job)
    with worker(gateway):
        seen = frames_until(stream, "artifacts started")
    # Only the saving is left, which needs no archive and which a cancellation is too late for.
    next((gateway.data_dir / "artifacts").glob("archive-*")).unlink()
    with worker(gateway) as last:
        seen += frames_until(stream, "artifacts started")
        gateway.http.post(f"{job['status_url']}/cancel")
        seen += stream
        last.terminate()
        assert last.wait(20) == 0

    steps = [(frame.step, frame.data.get("error_type")) for frame in seen]
    assert [step for step in steps if step[0].startswith(("materialize", "agent"))] == [
        *[("materialize started", None), ("materialize finished", None), ("agent started", None)],
        *[("agent failed", "WorkerLost"), ("agent started", None), ("agent finished", None)],
    ]
    done = status(gateway, job)
    assert [(trial["status"], trial["reward"]) for trial in done["result"]["trials"]] == [
        ("failed", None),
        ("succeeded", 1),
    ]
    assert (done["status"], done["usage"]["requests"], len(provider.received)) == ("failed", 2, 2)
    assert done["result"]["trials"][0]["fault"] == "infrastructure"
    counts = ("infrastructure_errors", "scored", "mean_reward")
    assert [[agent[name] for name in counts] for agent in done["result"]["agents"]] == [[1, 0, None], [0, 1, 1]]
    saved = downloaded(gateway, job, tmp_path)
    assert len(list(saved.glob("trial-*/config.json"))) == 2
    assert next(saved.glob("trial-1-*/printed.txt")).read_text() == f"KEY={'*' * len(new_key())}\n"


def test_a_worker_that_wakes_too_late_leaves_its_successors_files_alone(database, tmp_path):
    fields = {"workspace_id": 1, "member_id": 1, "key_id": 1, "correlation_id": "", "fingerprint": "", "shelf": ""}
    with database.write() as connection:
        job = add_job(connection, id="job", kind="agent", status="running", created_us=1, delivery=1, **fields)
    worker = SimpleNamespace(context=SimpleNamespace(database=database, data_dir=tmp_path))
    publisher = ArtifactPublisher(worker, JobLease(worker, job, threading.Event()), tmp_path / "work")
    trial = TrialRow(job.id, 1, "a", "oracle", None, "task", 1)
    successors = write_task(publisher.trial_dir(trial))
    requeue(database, job)

    with pytest.raises(JobHandoff):
        publisher.upload(trial)

    assert (successors.exists(), (tmp_path / "artifacts").exists()) == (True, False)


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_a_watcher_misses_and_repeats_nothing_over_restarts_of_the_server(start, tmp_path):
    gateway, let_go = start(extra=SETTINGS, env=harbor_env()), threading.Event()
    archive = packed(write_task(tmp_path / "task"))
    with Provider() as store:
        store.script = lambda exchange: let_go.wait(60) and exchange.reply(archive)
        job = submit(gateway, store.origin)
        seen = frames_until(frames(gateway, job), "materialize started")
        gateway.stop(signal.SIGKILL)
        let_go.set()

        stream = frames(gateway.start(), job, seen[-1].id)
        seen += frames_until(stream, "agent started")[1:]
        gateway.process.terminate()
        seen += stream
        assert gateway.stop() == 0

        seen += list(frames(gateway.start(), job, seen[-1].id))[1:]

    assert seen == list(frames(gateway, job))
    assert [frame.id for frame in seen] == list(range(len(seen)))
    assert [frame.step for frame in seen[5:]] == [
        *(
            f"{phase} {state}"
            for phase in ("materialize", "agent")
            for state in ("started", "failed", "started", "finished")
        ),
        *["artifacts started", "artifacts finished", "done"],
    ]
    assert [(trial["status"], trial["reward"]) for trial in status(gateway, job)["result"]["trials"]] == [
        ("succeeded", 1)
    ]
