"""`serve --workers`. One install goes through all of it, in this order."""

import json
import re
import signal
import socket
import threading

import httpx2
import psutil
import pytest

from tests.support.gateway import Gateway, config_for, eventually
from tests.support.people import bearer
from tests.support.samples import CHAT

STDIO = '\n[mcp_servers.local]\ncommand = ["/bin/cat"]\n'


@pytest.fixture(scope="module")
def server(provider_server, postgres, tmp_path_factory):
    """Three start on an empty database and an empty folder, with no secret and no key given."""
    env = {"COUNTERFOIL_DATABASE_URL": postgres.new_database(), "COUNTERFOIL_ADMIN_KEY": None}
    folder, args = tmp_path_factory.mktemp("workers"), ["--workers", "3", "--grace-seconds", "60"]
    with Gateway(folder, config_for(provider_server.url), args, env) as running:
        running.key = eventually(lambda: re.search(r"shown only now\):\n +(\S+)", running.output))[1]
        running.http.headers.update(bearer(running.key) | {"connection": "close"})
        yield running


def workers_of(server):
    return [each for each in psutil.Process(server.process.pid).children() if is_running(each)]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def refuses_connections(server):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", server.port)) != 0


def hold_streams(provider):
    """Each stops after its first event, until the result is set."""
    go_on = threading.Event()

    def script(exchange):
        exchange.start_stream()
        exchange.write(CHAT.events[0])
        if go_on.wait(60):
            for event in CHAT.events[1:]:
                exchange.write(event)
            exchange.end_stream()

    provider.script = script
    return go_on


def test_workers_greet_once_and_agree_on_the_key_and_the_secret(server, provider):
    provider.replies(CHAT.reply)
    assert {CHAT.call(server).status_code for _ in range(12)} == {200}
    assert server.output.count("is listening on") == server.output.count("Admin key") == 1
    assert [key["name"] for key in server.http.get("/api/api-keys").json()] == ["admin"]
    assert [path.name for path in server.data_dir.glob("secret*")] == ["secret"]
    listed = json.loads(server.run("nodes", "--json").stdout)
    assert sorted(node["pid"] for node in listed) == sorted(worker.pid for worker in workers_of(server))
    assert len(listed) == 3


def test_a_dead_worker_is_replaced_and_its_open_call_recorded(server, provider):
    go_on, before = hold_streams(provider), workers_of(server)
    with CHAT.open_stream(server) as stream:
        [busy] = [
            worker
            for worker in before
            if any(each.raddr and each.laddr.port == server.port for each in worker.net_connections())
        ]
        busy.kill()
        go_on.set()
        assert server.rows(1, outcome="interrupted")[0]["request_id"] == stream.headers["x-request-id"]
    eventually(lambda: len(set(workers_of(server)) - {busy}) == 3)
    assert f"Worker {busy.pid} ended with status -9" in server.output


def test_no_worker_takes_up_a_stdio_server_at_a_reload(server):
    file = server.folder / "counterfoil.toml"
    settings = file.read_text()
    file.write_text(settings + STDIO)
    eventually(lambda: server.output.count("--workers would scatter") == 3)
    file.write_text(settings)


def test_ctrl_c_lets_a_stream_finish_and_a_second_one_cuts_the_next(server, provider):
    first_may_end, workers = hold_streams(provider), workers_of(server)
    with CHAT.open_stream(server) as first:
        second_may_end = hold_streams(provider)
        with CHAT.open_stream(server) as second:
            for process in (server.process, *workers):  # as a terminal does
                process.send_signal(signal.SIGINT)
            eventually(lambda: refuses_connections(server))
            first_may_end.set()
            assert first.read().endswith(b"data: [DONE]\n\n")
            assert server.process.poll() is None
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(30) == 0
            with pytest.raises(httpx2.TransportError):
                second.read()
    second_may_end.set()
    assert not any(map(is_running, workers))
    assert "Traceback" not in server.output
    assert not list((server.data_dir / "journal").iterdir())
    assert server.run("nodes", "--json").stdout == "[]\n"


def test_sighup_reaches_every_worker_and_none_outlives_a_killed_supervisor(server):
    (server.folder / "counterfoil.toml").unlink()
    server.args = ["--workers", "2"]
    workers = workers_of(server.start())
    server.process.send_signal(signal.SIGHUP)
    eventually(lambda: server.output.count("There is nothing to reload") == len(workers) == 2)
    server.stop(signal.SIGKILL)
    eventually(lambda: not any(map(is_running, workers)))
    assert server.run("verify").returncode == 0


def test_what_keeps_workers_from_starting_is_said_once(server):
    def refusal(**env):
        done = server.run("serve", "--port", "0", env={"COUNTERFOIL_WORKERS": "3", **env})
        assert (done.returncode, done.stdout, len(done.stderr.splitlines())) == (1, "", 1)
        return done.stderr

    assert "only a PostgreSQL database" in refusal(COUNTERFOIL_DATABASE_URL="")
    assert "Every node needs the same secret" in refusal(COUNTERFOIL_SECRET="made-up-secret-of-some-other-install")
    (server.folder / "counterfoil.toml").write_text(STDIO)
    assert "`local` has a `command`" in refusal()
