"""What begins on one node goes on at another, as it would behind a load balancer."""

import json
import re
import signal
import socket
import threading

import psycopg
import pytest

from counterfoil.core.clock import now_us
from counterfoil.server.worker import find_gateway
from counterfoil.store.access.nodes import Node, save_node
from counterfoil.store.access.settings import write_gateway_url
from tests.support.budgets import MODELS, dime, uses_its_limit
from tests.support.gateway import config_for, eventually
from tests.support.harbor import harbor_env
from tests.support.nodes import cluster
from tests.support.people import bearer
from tests.support.provider import Provider
from tests.support.runs import frames, frames_until, status, submit
from tests.support.samples import RESPONSES, response

RUNS = '[runs]\nallow_archive_hosts = ["127.0.0.1"]\nworkspace_quota = 1\nworker_timeout_seconds = 2\n'


@pytest.fixture(scope="module")
def nodes(provider_server, postgres, tmp_path_factory):
    config, url = config_for(provider_server.url, MODELS + RUNS, bodies=False), postgres.new_database(migrated=True)
    with cluster(tmp_path_factory.mktemp("nodes"), url, config, env=harbor_env()) as running:
        yield running


def test_the_link_of_one_node_signs_in_once_on_any(nodes):
    one, other = nodes
    link = re.search(r"/login\?token=\S+", one.output)[0]
    assert link in other.output
    cookie = other.http.get(link).headers["set-cookie"].partition(";")[0]
    assert one.http.get("/account", headers={"cookie": cookie}).status_code == 200
    assert "This link has been used" in one.http.get(link).text


def test_a_new_key_and_its_stored_response_work_at_once_on_the_other_node(nodes, provider):
    one, other = nodes
    key, stranger = other.new_key("owner"), other.new_key("stranger")
    for turn in range(3):
        provider.replies(response(f"resp_{turn}"))
        earlier = {"previous_response_id": f"resp_{turn - 1}"} if turn else {}
        assert RESPONSES.call(nodes[turn % 2], key, **earlier).status_code == 200
    assert other.http.get("/v1/responses/resp_2", headers=bearer(stranger)).status_code == 404
    assert one.http.get("/v1/responses/resp_2", headers=bearer(key)).status_code == 200


def test_what_needs_every_record_waits_for_the_other_nodes_writer(nodes, provider):
    one, other = nodes
    provider.script = uses_its_limit
    request_id = dime(other, None, run="just-ended").headers["x-request-id"]
    assert one.http.get(f"/api/logs/{request_id}/receipt").status_code == 200


def test_a_worker_takes_the_nearest_living_node(database):
    def after(name, host, url, seen_us):
        with database.write() as connection:
            write_gateway_url(connection, "http://last")
            save_node(connection, Node(name, host, 1, url, f"http://local-{name}", seen_us, 0))
        return find_gateway(database)

    soon = now_us() + 60_000_000
    assert after("dead", socket.gethostname(), "http://dead", 0) == "http://last"
    assert after("unreachable", "far", "http://0.0.0.0:8780", soon) == "http://last"
    assert after("public", "far", "https://llm.example", soon) == "https://llm.example"
    assert after("near", socket.gethostname(), "https://near", soon) == "http://local-near"


def test_a_quota_holds_across_nodes_and_a_dead_nodes_job_and_claim_are_recovered(nodes, provider):
    let_go, provider.script = threading.Event(), uses_its_limit
    with Provider() as store:
        store.script = lambda exchange: let_go.wait(60) and exchange.reply(b"", 404)
        first, second = (submit(node, store.origin) for node in nodes)
        seen = [frames_until(frames(node, first), "materialize started") for node in nodes]
        assert seen[0] == seen[1]
        eventually(lambda: store.received)
        [dying] = [node for node in nodes if any(node.data_dir.glob(f"*/{first['job_id']}*"))]
        [living] = set(nodes) - {dying}
        assert dime(dying, dying.new_key("capped", budget_usd=10)).is_success
        assert (status(living, second)["status"], len(store.received)) == ("queued", 1)

        dying.stop(signal.SIGKILL)
        eventually(lambda: len(store.received) == 2)
        assert status(living, second)["status"] == "queued"
        let_go.set()
        steps = [(frame.step, frame.data.get("error_type")) for frame in frames(living, first)]
        assert steps.index(("materialize failed", "WorkerLost")) < len(steps) - 2
        frames_until(frames(living, second), "done")

    [lost] = [node for node in json.loads(living.run("nodes", "--json").stdout) if node["pid"] == dying.process.pid]
    [claim] = lost["claims"]
    assert claim["cap"] == "key capped" and 0.1 <= claim["amount_usd"] < 10
    assert "was alive at" in living.run("nodes", "release", lost["id"]).stderr
    with psycopg.connect(living.env["COUNTERFOIL_DATABASE_URL"]) as connection:
        connection.execute("UPDATE nodes SET seen_us = seen_us - 30000000 WHERE id = %s", [lost["id"]])
        # DBOS's default is a hash of the code, and an upgraded node would never take what was queued before.
        assert connection.execute("SELECT DISTINCT application_version FROM dbos.workflow_status").fetchall() == [
            ("1",)
        ]
    assert re.search(rf"{lost['id']} .* silent since .* key capped", living.run("nodes").stdout)
    assert "Its journal is not lost" in dying.run("nodes", "release", lost["id"]).stderr
    assert "Released 1 allocation." in living.run("nodes", "release", lost["id"]).stderr
    assert lost["id"] not in living.run("nodes").stdout
    newest = living.http.get("/api/logs", params={"log_type": "audit"}).json()["items"][0]
    assert living.row(newest["request_id"])["log_metadata"]["claims"] == [claim]
