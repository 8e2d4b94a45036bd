"""What a sandbox can reach beside the gateway. These run in a network namespace that holds only their own servers."""

import asyncio
import json
import socket

import pytest

from counterfoil.config.runs import read_sandbox
from counterfoil.core.errors import ConfigError
from counterfoil.runs.errors import RunError
from counterfoil.runs.harbor.network import Proxy, check_task_hosts
from counterfoil.runs.harbor.plugin.control import NETWORK_POLICY
from counterfoil.runs.harbor.plugin.relay import relay
from tests.support.docker import HOST
from tests.support.harbor import SOLVE, TEST, fetch, run_trial, trial_in, write_task
from tests.support.provider import Provider

SCORE_1 = "echo 1 > /logs/verifier/reward.txt"


@pytest.fixture
def server(docker):
    with Provider(host=HOST) as server:
        server.replies(b"42")
        yield server


def through_proxy(directory, allow_hosts, request, task_hosts=("*",)):
    """Returns all that the proxy answers, and its verdicts."""
    (directory / NETWORK_POLICY).write_text(json.dumps(task_hosts))
    proxy, listener = Proxy(allow_hosts, directory), socket.create_server(("127.0.0.1", 0))

    async def ask():
        serving = asyncio.create_task(relay(listener, proxy.connect))
        reader, writer = await asyncio.open_connection(*listener.getsockname())
        writer.write(request.encode())
        response = await reader.read()
        writer.close()
        serving.cancel()
        return response.decode()

    return asyncio.run(ask()), [attempt.verdict for attempt in proxy.attempts]


def test_a_tunnel_and_a_plain_request_reach_an_allowed_host(server, tmp_path):
    target = f"{HOST}:{server.server_port}"
    tunnel = f"CONNECT {target} HTTP/1.1\r\n\r\nGET /inside HTTP/1.0\r\n\r\n"
    plain = (
        f"POST http://{target}/a?b HTTP/1.1\r\nHost: other.test\r\nProxy-Connection: x\r\nContent-Length: 2\r\n\r\nhi"
    )

    for request in tunnel, plain:
        response, verdicts = through_proxy(tmp_path, [f"192.0.2.0/30:{server.server_port}"], request)
        assert (response[:12], response[-2:], verdicts) == ("HTTP/1.1 200", "42", ["allowed"])

    inside, posted = server.received
    assert (inside.path, posted.path, posted.body) == ("/inside", "/a?b", b"hi")
    assert dict(posted.headers) == {"Connection": "close", "Host": target, "Content-Length": "2"}


@pytest.mark.parametrize(
    ("allow_hosts", "task_hosts", "verdict"),
    [
        ([], ["*"], "not in allow_hosts"),
        ([HOST], ["*"], "not in allow_hosts"),  # which means ports 80 and 443
        (["*:{port}", f"{HOST}:1"], ["*"], "a private address"),
        ([HOST + ":{port}"], [], "not allowed by the task"),
        ([HOST + ":{port}"], ["*.test"], "not allowed by the task"),
    ],
)
def test_a_host_needs_the_consent_of_both_the_operator_and_the_task(server, tmp_path, allow_hosts, task_hosts, verdict):
    allow_hosts = [entry.format(port=server.server_port) for entry in allow_hosts]
    request = f"GET http://{HOST}:{server.server_port}/ HTTP/1.1\r\n\r\n"

    response, verdicts = through_proxy(tmp_path, allow_hosts, request, task_hosts)

    assert (response[:12], verdicts, server.received) == ("HTTP/1.1 403", [verdict], [])
    assert response.endswith(f" is {verdict}.\n")


@pytest.mark.parametrize("line", ["", "GET / HTTP/1.1", f"CONNECT {HOST}:99999 HTTP/1.1", "GET http://é/ HTTP/1.1"])
def test_what_is_not_a_proxy_request_is_refused(tmp_path, line):
    response, verdicts = through_proxy(tmp_path, [], f"{line}\r\n\r\n")

    assert (response[:12], verdicts) == ("HTTP/1.1 400", [])


def test_the_hosts_that_a_task_lists_must_all_be_allowed():
    allowed = ["*.Files.test", "one.test:8080", "10.1.0.0/16"]
    check_task_hosts(["a.b.files.test", "*.files.test", "ONE.test", "10.1.2.0/24", "10.1.2.3"], allowed)
    for host in "files.test", "myfiles.test", "*.one.test", "10.0.0.0/8", "10.1.0.0.test":
        with pytest.raises(RunError, match="allow_hosts"):
            check_task_hosts([host], allowed)


@pytest.mark.parametrize("entry", ["https://a.test", "a.test/simple", "a.*", "", "a.test:0", "10.0.0.1/8", "10.1"])
def test_an_entry_that_could_never_match_is_refused(tmp_path, entry):
    with pytest.raises(ConfigError, match=r"runs\.sandbox\.allow_hosts: entry 2 "):
        read_sandbox({"allow_hosts": ["*.a.test:8443", entry]}, tmp_path)


def test_each_phase_has_the_network_that_the_task_gives_it(server, tmp_path):
    toml = f'agent.network_mode = "no-network"\n[verifier]\nnetwork_mode = "allowlist"\nallowed_hosts = ["{HOST}"]'
    write_task(
        tmp_path / "task", f"{fetch(server, '/agent')}; {SOLVE}", f"{fetch(server, '/tests')} && {TEST}", toml=toml
    )

    refused = run_trial(trial_in(tmp_path))
    outcome = run_trial(trial_in(tmp_path), allow_hosts=(f"{HOST}:{server.server_port}",))

    assert (refused.error_type, refused.reward) == ("NetworkNotAllowedError", None)
    assert (outcome.error, outcome.reward) == (None, 1)
    assert [request.path for request in server.received] == ["/tests"]


@pytest.mark.parametrize(
    ("way", "mode", "error"),
    [
        ("proxy", "public", f"could not reach {HOST}:"),
        ("direct", "public", 'printed "Network is unreachable"'),
        ("both", "no-network", None),
    ],
)
def test_tests_that_are_denied_their_network_give_no_score_whatever_they_write(server, tmp_path, way, mode, error):
    ways = {"proxy": fetch(server, "/"), "direct": f"echo > /dev/tcp/{HOST}/{server.server_port}"}
    test = f"{ways.get(way) or '; '.join(ways.values())}; {SCORE_1}"
    write_task(tmp_path / "task", test=test, toml=f'verifier.network_mode = "{mode}"')

    outcome = run_trial(trial_in(tmp_path))

    assert (outcome.error_type, server.received) == (error and "VerifierNetworkError", [])
    assert error in outcome.error if error else outcome.reward == 1
