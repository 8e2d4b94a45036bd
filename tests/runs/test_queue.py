"""Admission, cancelling and bad requests. A slow archive holds a job open, so no agent has to run."""

import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import yaml

from counterfoil.core.clock import DAY_US
from tests.conftest import DATABASES
from tests.support.budgets import unique
from tests.support.gateway import ADMIN_KEY, Gateway
from tests.support.harbor import harbor_env, write_task
from tests.support.people import add_member, bearer, code_of
from tests.support.provider import Provider
from tests.support.runs import (
    AGENT_RUNS,
    ARCHIVES,
    JOBS,
    NOP,
    downloaded,
    ended,
    frames,
    frames_until,
    packed,
    request_for,
    status,
    submit,
    upload,
)
from tests.support.sinks import database_of

SETTINGS = """
[runs]
allow_archive_hosts = ["127.0.0.1"]
workspace_quota = 1
max_archive_mb = 1
max_unpacked_mb = 2
artifacts = "memory://bucket/runs"
"""


@pytest.fixture(scope="module", params=DATABASES)
def gateway(request, tmp_path_factory):
    """It has no provider."""
    url = request.getfixturevalue("postgres").new_database() if request.param == "postgresql" else None
    env = harbor_env() | {"COUNTERFOIL_DATABASE_URL": url}
    with Gateway(tmp_path_factory.mktemp("queue"), SETTINGS, env=env) as running:
        yield running


@pytest.fixture
def store():
    """Answers 404 once it is let go."""
    let_go = threading.Event()
    with Provider() as server:
        server.script = lambda exchange: let_go.wait(60) and exchange.reply(b"", 404)
        yield SimpleNamespace(url=f"{server.origin}/a.zip?signature=made-up", let_go=let_go.set, server=server)
        let_go.set()


def own_workspace(gateway, **fields):
    name = unique("team")
    gateway.http.post("/api/workspaces", json={"name": name, **fields}).raise_for_status()
    return bearer(gateway.new_key(name, member=add_member(gateway, name, workspace=name))), name


def test_a_workspace_waits_for_its_quota_and_holds_up_no_other(gateway, store):
    (ours, _), (theirs, _) = own_workspace(gateway), own_workspace(gateway, run_quota=2)
    first, second, third = (submit(gateway, store.url, headers=ours) for _ in range(3))
    others = [submit(gateway, store.url, headers=theirs) for _ in range(2)]
    for job in (first, *others):
        frames_until(frames(gateway, job), "materialize started")
    assert [status(gateway, job)["status"] for job in (first, second, third)] == ["running", "queued", "queued"]

    assert gateway.http.post(f"{second['status_url']}/cancel", headers=ours).json()["status"] == "cancelled"
    assert [frame.step for frame in frames(gateway, second)] == [
        "meta",
        "admission started",
        "admission failed",
        "done",
    ]
    assert code_of(gateway.http.post(f"{first['status_url']}/cancel", headers=theirs)) == (404, "job_not_found")
    gateway.http.post(f"{first['status_url']}/cancel", headers=ours)
    assert ended(gateway, first)["status"] == "cancelled"
    frames_until(frames(gateway, third), "materialize started")
    store.let_go()
    assert [ended(gateway, job)["status"] for job in (third, *others)] == ["failed"] * 3
    assert code_of(gateway.http.post(f"{third['status_url']}/cancel")) == (409, "job_ended")
    page = gateway.http.get(JOBS, params={"status": "cancelled"}, headers=ours).json()
    assert [job["job_id"] for job in page["items"]] == [second["job_id"], first["job_id"]]


def test_a_failure_is_told_by_its_type_and_explained_only_on_the_status_route(gateway, store, tmp_path):
    store.let_go()
    job = submit(gateway, store.url)
    seen = list(frames(gateway, job))
    steps = {frame.step: frame.data for frame in seen}

    assert steps["credentials finished"]["model_key_leased"] is False
    failed = {"event": "phase", "phase": "materialize", "state": "failed", "error_type": "ArchiveUnavailable"}
    assert (steps["materialize failed"], steps["artifacts finished"]["after_failure"]) == (failed, True)
    assert status(gateway, job)["error"] == "The archive could not be fetched: 127.0.0.1 answered with status 404."
    assert "signature" not in f"{seen} {gateway.output}"
    files = {path.name for path in downloaded(gateway, job, tmp_path).iterdir()}
    assert files >= {
        "proxy_usage.json",
        "proxy_inferences.jsonl",
        "proxy_inference_payloads.jsonl",
        "ledger_receipt.json",
    }
    assert not (gateway.data_dir / "artifacts").exists()


def test_bad_archives_fail_materialize_with_the_reason(gateway, store, tmp_path):
    def error_of(url, **fields):
        return ended(gateway, submit(gateway, url, NOP, **fields))["error"]

    task = write_task(tmp_path / "task", files={"environment/Dockerfile": "FROM scratch"})
    assert "image" in error_of(upload(gateway, packed(task)))
    assert "no task `other`. It holds: my-task" in error_of(upload(gateway, packed(task)), tasks=["other"])
    (task / "zeros").write_bytes(bytes(3 << 20))
    assert "inflates past the limit of 2 MiB" in error_of(upload(gateway, packed(task)))
    store.server.replies(bytes(2 << 20))
    assert "over the limit of 1 MiB" in error_of(store.url)
    with socket.create_server(("127.0.0.2", 0)) as forbidden:
        forbidden.setblocking(False)
        store.server.replies(b"", status=302, headers={"location": f"http://127.0.0.2:{forbidden.getsockname()[1]}/"})
        assert "allow_archive_hosts" in error_of(store.url)
        with pytest.raises(BlockingIOError):
            forbidden.accept()


def test_one_idempotency_key_makes_one_job(gateway):
    key, _ = own_workspace(gateway, run_quota=0)
    url, once = upload(gateway, b"PK", key), key | {"idempotency-key": "try-1", "x-correlation-id": unique("run")}
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(lambda _: submit(gateway, url, headers=once)["job_id"], range(6)))) == 1
    assert upload(gateway, b"PK", key) == url
    other = gateway.http.post(f"{JOBS}/execute-tasks", json=request_for(url, NOP), headers=once)
    assert code_of(other) == (409, "idempotency_key_reused")
    submit(gateway, url, headers=key)
    wanted = {"correlation_id": once["x-correlation-id"]}
    lists = ("/sandbox/v1/jobs", JOBS, AGENT_RUNS)
    assert [gateway.http.get(path, params=wanted).json()["total"] for path in lists] == [1, 1, 0]


def test_a_job_whose_key_was_revoked_while_it_waited_does_not_run(gateway, store):
    key, name = own_workspace(gateway, run_quota=0)
    job = submit(gateway, store.url, headers=key)
    gateway.http.delete(f"/api/api-keys/{name}")
    gateway.http.patch(f"/api/workspaces/{name}", json={"run_quota": 1})
    assert frames_until(frames(gateway, job), "credentials failed")[-1].data["error_type"] == "KeyLapsed"
    assert (ended(gateway, job)["status"], store.server.received) == ("failed", [])


def test_each_change_is_audited_and_a_job_expires_with_the_log(gateway):
    key, _ = own_workspace(gateway, run_quota=0)
    uploaded = gateway.http.post(ARCHIVES, content=b"PK", headers=key)
    submitted = gateway.http.post(
        f"{JOBS}/execute-tasks", json=request_for(uploaded.json()["task_archive_url"]), headers=key
    )
    job = submitted.json()
    replies = [
        uploaded,
        submitted,
        *(gateway.http.post(f"{job['status_url']}/{verb}", headers=key) for verb in ("cancel", "rerun")),
    ]
    replies.append(gateway.http.post(AGENT_RUNS, json={"instruction": "x", "model": "m"}, headers=key))
    operations = [gateway.row(reply)["log_metadata"]["operation"] for reply in replies]
    assert operations == ["archive.create", "job.submit", "job.cancel", "job.submit", "job.submit"]

    def age(job, days):
        database = database_of(gateway)
        with database.write() as connection:
            earlier = ", ".join(f"{name} = {name} - {days * DAY_US}" for name in ("created_us", "finished_us"))
            connection.exec_driver_sql(f"UPDATE jobs SET {earlier} WHERE id = '{job['job_id']}'")
        database.close()
        gateway.http.post("/api/logs/sweep").raise_for_status()

    job = ended(gateway, submit(gateway, upload(gateway, b"no archive")))
    gateway.set_logging(body_retention_days=3)
    age(job, 2)
    assert gateway.http.get(job["artifacts_url"]).json()["files"]
    age(job, 2)
    assert code_of(gateway.http.get(job["artifacts_url"])) == (410, "artifacts_expired")
    assert (status(gateway, job)["error"], status(gateway, job)["status"]) == (None, "failed")
    age(job, 30)
    assert code_of(gateway.http.get(job["status_url"])) == (404, "job_not_found")
    listings = [{}, {"correlation_id": job["correlation_id"]}, {"correlation_id": "other"}, {"status": "queued"}]
    marks = [gateway.http.get("/sandbox/v1/jobs", params=each).json().get("incomplete") for each in listings]
    assert [mark and mark["missing"] for mark in marks] == ["jobs", "jobs", None, None]


def test_mistakes_in_a_request_are_refused_by_name(gateway):
    key, other = bearer(gateway.new_key(unique("kept"), allowed_models=["small"])), upload(gateway, b"PK")
    for body, expected in [
        (request_for("file:///task.tar.gz"), (422, "task_archive_url")),
        (request_for(other), (422, "No archive of yours")),
        (request_for("http://127.0.0.1/", NOP, NOP), (422, "name of its own")),
        (request_for("http://127.0.0.1/", NOP | {"harbor_agent": "os:system"}), (422, "harbor_agent")),
        (request_for("http://127.0.0.1/", NOP | {"model": "large"}), (403, "may not use `large`")),
        (request_for("http://127.0.0.1/", budget=1), (422, "`budget`")),
    ]:
        reply = gateway.http.post(f"{JOBS}/execute-tasks", json=body, headers=key)
        assert (reply.status_code, expected[1] in reply.json()["detail"]) == (expected[0], True), reply.text
    for instruction in (" ", "\\ud800"):
        body = f'{{"instruction": "{instruction}", "model": "m"}}'
        assert gateway.http.post(AGENT_RUNS, content=body).status_code == 422
    assert code_of(gateway.http.post(ARCHIVES, content=bytes((1 << 20) + 1))) == (413, "request_too_large")
    assert gateway.http.get(f"{JOBS}/%00").status_code == 404
    for correlation_id in ("x" * 257, "a\x01b"):
        with gateway.send_raw(
            AGENT_RUNS, {"instruction": "x", "model": "m"}, {"x-correlation-id": correlation_id}
        ) as sent:
            assert sent.recv(100).startswith(b"HTTP/1.1 400 ")


def test_every_sandbox_operation_documents_the_correlation_id(gateway):
    document = gateway.http.get("/openapi.json").json()
    assert yaml.load(gateway.http.get("/openapi.yaml").text, yaml.CSafeLoader) == document
    assert document["components"]["parameters"]["CorrelationId"]["name"] == "x-correlation-id"
    operations = [
        each for path, its in document["paths"].items() if path.startswith("/sandbox/") for each in its.values()
    ]
    reference = {"$ref": "#/components/parameters/CorrelationId"}
    assert len(operations) == 28 and all(each["parameters"].count(reference) == 1 for each in operations)


def test_five_hundred_watchers_all_get_every_frame(gateway):
    key, _ = own_workspace(gateway, run_quota=0)
    job = submit(gateway, upload(gateway, b"PK", key), headers=key)
    request = f"GET {job['events_url']} HTTP/1.1\r\nhost: x\r\nx-api-key: {ADMIN_KEY}\r\nconnection: close\r\n\r\n"
    watchers = [socket.create_connection(("127.0.0.1", gateway.port), timeout=60) for _ in range(500)]
    for watcher in watchers:
        watcher.sendall(request.encode())
    assert all(watcher.recv(1) for watcher in watchers)
    gateway.http.post(f"{job['status_url']}/cancel")
    for watcher in watchers:
        with watcher, watcher.makefile("rb") as stream:
            assert [line for line in stream if line.startswith(b"id: ")] == [b"id: %d\n" % n for n in range(4)]


def test_until_harbor_is_installed_an_enqueue_says_so(start):
    reply = start().http.post(AGENT_RUNS, json={"instruction": "x", "model": "m"})
    assert code_of(reply) == (503, "harbor_not_installed")
    assert "counterfoil runs setup" in reply.text
