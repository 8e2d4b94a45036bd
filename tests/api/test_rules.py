"""Walks the route table: every route has a rule, and the server keeps to it."""

import re
import time
from types import SimpleNamespace

import httpx2
import pytest
from fastapi.routing import iter_route_contexts

from counterfoil.api.app import build_api
from counterfoil.api.permissions import RULES, GuardedRoute, Rule
from counterfoil.api.routers import routers_for
from tests.support.harbor import harbor_env
from tests.support.people import add_member, bearer, logged_in
from tests.support.runs import ended, submit, upload
from tests.support.samples import CHAT
from tests.support.sdk_records import sent
from tests.support.sizes import size

SECRET = "of-someone-else"
ADMITTED = {
    Rule.OWN: {"plain key", "member's key", "member", "lead", "auditor's key", "auditor"},
    Rule.WRITER: {"plain key", "member's key"},
    Rule.DOER: {"plain key", "member's key", "member", "lead"},
    Rule.LOGIN: {"member", "lead", "auditor"},
    Rule.KEY_OWNER: {"member", "lead"},
    Rule.TEAM_READER: {"lead", "auditor's key", "auditor"},
    Rule.MANAGER: {"lead"},
    Rule.OVERSEER: {"auditor's key", "auditor"},
    Rule.ADMIN: set(),
}
gateway_env = harbor_env


def routes_with(*rules):
    return [route for route, rule in RULES.items() if rule in rules]


@pytest.fixture(scope="module")
def world(any_gateway, provider_server):
    """Another member's workspace, key and call, all named `SECRET`, and a caller of each kind."""
    gateway, provider_server.script = any_gateway, CHAT.script
    gateway.http.post("/api/workspaces", json={"name": SECRET})
    key = gateway.new_key(SECRET, member=add_member(gateway, SECRET, workspace=SECRET))
    callers = {"member": logged_in(gateway, "reader"), "auditor": logged_in(gateway, "checker", role="auditor")}
    callers["lead"] = logged_in(gateway, "leader", role="lead")
    for kind, member in [("plain key", "admin"), ("member's key", "reader"), ("auditor's key", "checker")]:
        callers[kind] = bearer(gateway.new_key(kind, member=member))
    own = gateway.row(CHAT.call(gateway, headers=callers["member's key"] | {"x-correlation-id": "mine"}))
    gateway.row(CHAT.call(gateway, "sk-bad", {"x-correlation-id": SECRET}))
    theirs = gateway.row(CHAT.call(gateway, key, {"x-correlation-id": SECRET}))

    system = gateway.http.post("/v1/systems", json={"name": SECRET}, params={"workspace": SECRET}).json()
    gateway.http.post("/v1/logs/batch", json=[sent(agent=SECRET)], headers=bearer(key))
    job = ended(gateway, submit(gateway, upload(gateway, b"PK", bearer(key)), headers=bearer(key), task_slug=SECRET))
    names = {"request_id": theirs["request_id"], "system_id": system["id"], "seq": "1"}
    names |= {
        "job_id": job["job_id"],
        "path": "job.json",
        "month": time.strftime("%Y-%m", time.gmtime(theirs["timestamp"])),
    }

    client = httpx2.Client(base_url=gateway.url, trust_env=False)

    def ask(route, headers, **params):
        method, path = route.split()
        path = re.sub(r"\{(\w+)\}", lambda found: names.get(found[1], SECRET), path)
        if path.endswith("/compare"):
            params = {"a": SECRET, "b": SECRET} | params
        return client.request(method, path, params=params, json={}, headers=headers)

    with client:
        yield SimpleNamespace(gateway=gateway, callers=callers, ask=ask, own=own)


def test_every_route_has_a_rule_and_every_rule_a_route():
    routes = list(iter_route_contexts(build_api(backend=None).routes))
    assert all(isinstance(route.original_route, GuardedRoute) for route in routes)
    assert sorted(f"{method} {route.path_format}" for route in routes for method in route.methods) == sorted(RULES)


def test_every_route_is_among_those_that_are_loaded_for_its_path():
    for route in build_api(backend=None).routes:
        assert route in build_api(None, routers_for(route.path_format)).routes


def test_a_route_with_no_rule_cannot_be_built():
    with pytest.raises(KeyError, match="GET /api/new"):
        GuardedRoute("/api/new", lambda: None)


@pytest.mark.postgresql_at_full_size
def test_a_route_refuses_all_whom_its_rule_does_not_name(world):
    for route in routes_with(*ADMITTED):
        assert world.ask(route, {}).status_code == 401, route
        for kind in world.callers.keys() - ADMITTED[RULES[route]]:
            assert world.ask(route, world.callers[kind]).status_code == 403, (route, kind)


@pytest.mark.postgresql_at_full_size
def test_no_route_shows_or_changes_what_is_someone_elses(world):
    filters = [{}, {"user": SECRET}, {"correlation_id": SECRET}, {"log_type": "audit"}, {"search": SECRET, "limit": 9}]
    filters += [{"workspace": SECRET}, {"log_type": "sdk"}]
    for route in routes_with(Rule.OWN, Rule.DOER, Rule.KEY_OWNER):
        for kind in ADMITTED[RULES[route]] - {"auditor", "auditor's key"}:
            # A route that names one thing is not a search, and only the workspace could widen it.
            for params in size([{}, {"workspace": SECRET}], full=filters) if "{" in route else filters:
                reply = world.ask(route, world.callers[kind], **params)
                assert SECRET not in reply.text, (route, kind, params)
                is_unknown = reply.status_code == 422 and reply.json()["error"]["param"] in params
                names_theirs = "{" in route.replace("{month}", "")  # a month is everyone's
                assert not names_theirs or reply.status_code == 404 or is_unknown, (route, kind)


def test_a_run_is_compared_only_with_one_that_the_caller_may_read(world):
    for kind in ("member", "member's key"):
        assert world.ask("GET /api/runs/compare", world.callers[kind], a="mine", b="mine").status_code == 200
        for own, side in ("ab", "ba"):
            for named in ({}, {f"{side}_workspace": SECRET}):
                reply = world.ask("GET /api/runs/compare", world.callers[kind], **{own: "mine"}, **named)
                assert reply.status_code == 404


def test_an_auditor_reads_what_an_admin_does_and_changes_nothing(world):
    admin = dict(world.gateway.http.headers)
    world.ask("GET /api/ledger/checkpoint", admin)  # which waits for the rows of earlier refusals
    readers = admin, world.callers["auditor"], world.callers["auditor's key"]
    routes = set(routes_with(Rule.OWN, Rule.TEAM_READER, Rule.OVERSEER)) - {
        "GET /api/auth/me",
        "POST /api/reconcile",
    }  # which takes a file
    # These reads are audited, which changes the ledger a moment later.
    for route in sorted(routes, key=lambda route: bool(re.search("api-keys|members|workspaces|config", route))):
        assert route.startswith("GET ")
        params = {"from": 1} if "consistency" in route else {"workspace": SECRET} if " /v1/" in route else {}
        seen = [world.ask(route, headers, **params) for headers in readers]
        assert [reply.status_code for reply in seen] == [200] * 3, route
        # The checkpoint in each of these covers the audit row of its own export.
        assert route.endswith(("/bundle", "/v1/logs/export")) or len({reply.text for reply in seen}) == 1, route


def test_a_member_sees_their_own_rows_and_a_plain_key_its_own(world):
    def seen_by(kind):
        page = world.ask("GET /api/logs", world.callers[kind], outcome="success").json()
        return [row["request_id"] for row in page["items"]]

    assert seen_by("member") == seen_by("member's key") == [world.own["request_id"]]
    assert seen_by("plain key") == []
    assert world.ask("GET /api/logs/stats", world.callers["plain key"]).json()["total"] == 0


@pytest.mark.parametrize("kind", ["member", "auditor", "auditor's key"])
def test_logins_and_auditors_call_no_model(world, kind):
    assert CHAT.call(world.gateway, headers=world.callers[kind]).status_code == 403
