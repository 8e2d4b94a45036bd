"""SandboxClient, against real servers."""

import asyncio
import os
import signal
import socket
import tarfile
import threading
from decimal import Decimal

import psutil
import pytest
from counterfoil_sdk import BackendError, CounterfoilError, SandboxClient

from tests.support.gateway import ADMIN_KEY, Gateway, config_for, eventually
from tests.support.harbor import harbor_env, write_task

QUEUES = "[runs]\nserve_runs_jobs = false"
RUN = {"instruction": "Say hello.", "model": "gpt-4o"}
META = b'id: 0\nevent: meta\ndata: {"job_id":"job"}\n\n'


@pytest.fixture(autouse=True)
def _no_settings(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("COUNTERFOIL_", "SANDBOX_"))]:
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def queue(provider_server, tmp_path_factory):
    """It takes jobs, and runs none."""
    config = config_for(provider_server.url, f"{QUEUES}\nmax_archive_mb = 1")
    with Gateway(tmp_path_factory.mktemp("queue"), config) as running:
        yield running


async def collected(events):
    return [event async for event in events]


def test_a_job_is_followed_across_a_restart_and_downloaded(start, provider, tmp_path):
    server = start(extra=QUEUES, env=harbor_env())
    with tarfile.open(tmp_path / "task.tar.gz", "w:gz") as tar:
        tar.add(write_task(tmp_path / "task"), "task")

    def restart_to_run_jobs():
        server.stop(signal.SIGKILL)
        (server.folder / "counterfoil.toml").write_text(config_for(provider.url))
        server.args += ["--port", str(server.port)]
        server.start()

    async def scenario():
        async with SandboxClient(server.url, ADMIN_KEY) as client:
            archive = await client.upload_archive(tmp_path / "task.tar.gz")
            body = {
                "task_slug": "task",
                "metadata": {"task_archive_url": archive["task_archive_url"]},
                "agents": [{"name": "a", "harbor_agent": "oracle"}],
            }
            job = (await client.submit_execute_tasks(body, correlation_id="eval-42"))["job_id"]
            stream = client.events(job)
            events = [await anext(stream), await anext(stream)]
            rest, _ = await asyncio.gather(collected(stream), asyncio.to_thread(restart_to_run_jobs))
            events += rest

            assert [event["id"] for event in events] == list(range(12))
            assert (events[0]["event"], events[-1]["event"], events[-1]["status"]) == ("meta", "done", "succeeded")
            assert await collected(client.events(job, last_event_id=9)) == events[10:]
            assert await collected(client.events(job, last_event_id=11)) == []
            status = await client.wait(job)
            assert (status["correlation_id"], status["result"]["trials"][0]["reward"]) == ("eval-42", 1)
            with tarfile.open(await client.download_artifacts(job, tmp_path / "out.tar.gz")) as tar:
                assert f"{job}/ledger_receipt.json" in tar.getnames()
            with pytest.raises(FileExistsError):
                await client.download_artifacts(job, tmp_path / "out.tar.gz")

    asyncio.run(scenario())


def test_ids_listing_cancelling_and_rerunning_without_a_with_block(queue, monkeypatch):
    monkeypatch.setenv("SANDBOX_GATEWAY_URL", queue.url)
    monkeypatch.setenv("SANDBOX_API_KEY", ADMIN_KEY)
    client = SandboxClient()
    assert repr(client) == f"SandboxClient('{queue.url}')"

    ticket = asyncio.run(client.submit_agent_run(RUN, request_id="old 名", idempotency_key="once"))
    assert asyncio.run(client.submit_agent_run(RUN, request_id="old 名", idempotency_key="once")) == ticket
    job = ticket["job_id"]
    with pytest.raises(TimeoutError):
        asyncio.run(client.wait(job, timeout=0.05))
    assert asyncio.run(client.cancel(job))["status"] == "cancelled"
    again = asyncio.run(client.rerun(job, {"budget_usd": Decimal("0.1")}))["job_id"]
    listed = asyncio.run(client.list_jobs(correlation_id="old 名"))["items"]
    assert [(each["job_id"], each["budget_usd"]) for each in listed] == [(again, 0.1), (job, None)]
    assert asyncio.run(client.list_jobs(correlation_id="old 名", status="queued"))["total"] == 1


def test_refusals_have_the_servers_words(queue):
    client = SandboxClient(queue.url, ADMIN_KEY)
    with pytest.raises(BackendError, match="HTTP 404: There is no job with that id") as refused:
        asyncio.run(collected(client.events("absent")))
    assert refused.value.code == "job_not_found"
    with pytest.raises(BackendError, match="HTTP 422: `model`"):
        asyncio.run(client.submit_agent_run({"instruction": "Hello."}))
    with pytest.raises(BackendError, match="HTTP 413: An archive may be up to 1 MiB"):
        asyncio.run(client.upload_archive(bytes(20 << 20)))
    with pytest.raises(ValueError, match="x-correlation-id"):
        asyncio.run(client.submit_agent_run(RUN, correlation_id="a\r\nb: c"))
    with pytest.raises(ValueError, match="no API key"):
        SandboxClient(queue.url)
    with pytest.raises(ValueError, match="plain http"):
        SandboxClient("http://gateway.test", ADMIN_KEY)


def test_many_streams_leave_the_executor_free_and_hang_up_however_they_end(queue):
    def sockets():
        ours = psutil.Process().net_connections()
        return sum(each.raddr[1:] == (queue.port,) for each in ours)

    def threads():
        return sum(thread.name.startswith("counterfoil-sandbox") for thread in threading.enumerate())

    async def scenario():
        client = SandboxClient(queue.url, ADMIN_KEY)
        job = (await client.submit_agent_run(RUN))["job_id"]
        async for _ in client.events(job):
            break
        await asyncio.to_thread(eventually, lambda: sockets() == 0, 5)

        waits = [asyncio.create_task(client.wait(job)) for _ in range(50)]
        await asyncio.to_thread(eventually, lambda: sockets() == 50)
        assert (await client.status(job))["status"] == "queued"
        for wait in waits[1:]:
            wait.cancel()
        await asyncio.to_thread(eventually, lambda: sockets() == 1, 5)

        await client.aclose()
        with pytest.raises(CounterfoilError, match="the client is closed"):
            await waits[0]
        await asyncio.to_thread(eventually, lambda: sockets() == threads() == 0, 5)

    asyncio.run(scenario())


def test_a_submission_whose_reply_is_lost_is_repeated_with_its_key(provider):
    provider.script = lambda call: call.drop() if len(provider.received) == 1 else call.reply({"job_id": "job"}, 202)
    client = SandboxClient(provider.url, ADMIN_KEY)
    for _ in range(2):
        assert asyncio.run(client.submit_agent_run(RUN)) == {"job_id": "job"}
    lost, repeated, other = (request.headers["idempotency-key"] for request in provider.received)
    assert lost == repeated != other


def test_a_stream_that_is_cut_or_falls_silent_resumes_after_its_last_whole_event(provider):
    released = threading.Event()

    def script(call):
        call.start_stream()
        if len(provider.received) == 1:
            call.write(META + b': keep-alive\n\nid: 1\nevent: phase\ndata: {}\n\nid: 2\nevent: done\ndata: {"st')
        elif len(provider.received) == 2:
            released.wait(10)
        else:
            call.write(META[6:] + b'id: 2\r\nevent: done\r\ndata: {"status":"failed"}\r\n\r\n')
        call.close_connection = True

    provider.script = script
    events = asyncio.run(collected(SandboxClient(provider.url, ADMIN_KEY, timeout=0.5, patience=10).events("job")))
    released.set()
    assert [event["event"] for event in events] == ["meta", "phase", "done"]
    assert [request.headers.get("last-event-id") for request in provider.received] == [None, "1", "1"]


def test_patience_ends():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        client = SandboxClient(f"http://127.0.0.1:{deaf.getsockname()[1]}", ADMIN_KEY, patience=0.2)
        with pytest.raises(BackendError, match="no response from") as failure:
            asyncio.run(client.wait("job"))
    assert failure.value.status is None


def test_the_key_follows_no_redirect_and_shows_in_no_error(provider):
    client = SandboxClient(provider.url, ADMIN_KEY)
    provider.script = lambda call: call.reply({}, 307, {"location": f"{provider.url}/moved"})
    with pytest.raises(BackendError, match="redirects are not followed"):
        asyncio.run(client.status("job"))
    assert len(provider.received) == 1
    provider.script = lambda call: call.reply({"detail": f"Not {ADMIN_KEY}."}, 401)
    with pytest.raises(BackendError, match=r"Not \[key\]"):
        asyncio.run(client.status("job"))


def test_a_download_that_is_cut_short_leaves_no_file(provider, tmp_path):
    def script(call):
        call.start_response(200, {"content-type": "application/gzip", "content-length": 100})
        call.wfile.write(b"half")
        call.drop()

    provider.script = script
    with pytest.raises(BackendError, match="cut short"):
        asyncio.run(SandboxClient(provider.url, ADMIN_KEY, patience=0).download_artifacts("job", tmp_path / "out"))
    assert list(tmp_path.iterdir()) == []
