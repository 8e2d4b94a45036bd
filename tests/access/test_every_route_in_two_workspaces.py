"""Walks the API's and the console's route tables. Two workspaces use the same names and ids, and never meet.

A new route is covered as it is, or fails here until `values` and `BODIES` say how to call it.
"""

import json
import re
import time
from contextlib import closing
from difflib import unified_diff
from pprint import pformat
from typing import NamedTuple

import httpx2
import pytest
from fastapi.routing import iter_route_contexts

from counterfoil.api.app import build_api
from counterfoil.api.inputs import query_parameters
from counterfoil.console.app import build_pages
from counterfoil.console.page import PageRoute
from tests.support.gateway import ADMIN_KEY
from tests.support.harbor import harbor_env
from tests.support.invoices import openai_bucket, page
from tests.support.people import PASSWORD, add_member, bearer, log_in
from tests.support.runs import (
    EXTERNAL_JOB,
    EXTERNAL_JOBS,
    EXTERNAL_RESULT,
    EXTERNAL_TRIAL,
    ended,
    request_for,
    submit,
    upload,
    use_external_job,
)
from tests.support.samples import CHAT
from tests.support.sdk_records import sent
from tests.support.sizes import size

gateway_env = harbor_env
AT_NOON = True  # many pages name today's date, and are compared with what they showed earlier

MONTH = time.strftime("%Y-%m", time.gmtime())
IN_THE_RUN = {"x-correlation-id": "nightly", "session-id": "thread"}
RECORD = sent(event_metadata={"session_id": "nightly"})
FILTERS = {"run": "nightly", "correlation_id": "nightly", "session_id": "thread", "api_key": "ci", "find": "night"}
FILTERS |= {"search": "night", "content": "prompt", "group_by": "run,key", "q": RECORD["event_id"]}
OF_TWO_RUNS = {"a_workspace", "b_workspace"}
IDLE_DAY = page([openai_bucket(1_700_006_400)])
BUDGET = {"tag": "project=atlas", "budget_usd": 5}
BODIES = {
    "PUT /api/budgets": BUDGET,
    "POST /api/api-keys": {"name": "new"},
    "PATCH /api/api-keys/{name}": {"rate_limit_rpm": 1},
    "POST /api/adjustments": {"kind": "fee", "amount_usd": 1, "reason": "Support", "api_key": "ci"},
    "POST /logs/adjust": {"kind": "fee", "amount_usd": 1, "reason": "Support", "api_key": "ci"},
    "POST /api/scores": {"run": "nightly", "name": "helpful", "value": 1},
    "POST /scores": {"run": "nightly", "name": "helpful", "value": 1},
    "POST /api/logs/erase": {"run": "nightly"},
    "POST /sandbox/agent/v1/runs": {"instruction": "Wait.", "model": "gpt-4o-mini"},
    f"POST {EXTERNAL_JOBS}": EXTERNAL_JOB,
    f"POST {EXTERNAL_JOBS}/{{job_id}}/keys": EXTERNAL_TRIAL,
    f"POST {EXTERNAL_JOBS}/{{job_id}}/results": EXTERNAL_RESULT,
    "POST /v1/logs/batch": [sent()],
    "POST /v1/systems": {"name": "app"},
    "PATCH /v1/systems/{system_id}": {"name": "renamed"},
    "PUT /v1/policies": {"sdk_enforcement": "block"},
    "POST /keys/create": {"name": "newer", "was.name": ""},
    "POST /statements/close": {"month": "2025-11"},
    "POST /api/reconcile/book": json.loads(IDLE_DAY),
    "POST /settings/erase": {"kind": "run", "which": "nightly"},
}
# These concern only the caller's own login, and some would end it.
LOGINS = re.compile(r"/(login|logout|password)$|/login/oidc|/device")
# These need a host on the internet, so the change itself is refused.
TRACING = re.compile(r"/tracing$")
# These show the size of the ledger, which all workspaces share. They are checked only for the other's names.
LEDGER = re.compile(r"/ledger/|/receipt|/evidence($|/(checkpoint|bundle|sdk-records))|/v1/logs/export|/logs/tail")
# The only changes that a lead may make. A workspace's own limits are not among them.
OF_A_LEAD = re.compile(r"(/api)?/(api-keys|keys|members(?!/workspace)|budgets|scores)|.*/(cancel|tracing|verify-sdk)")
CHANGING = re.compile(r'"error_id":"\w+"|data-(seen|last)[\w-]*="\d+"|"exported_at": ?"[^"]+"|start_date=[\w%-]+Z')


class Route(NamedTuple):
    method: str
    path: str
    parameters: set
    fields: set
    is_page: bool

    def __str__(self):
        return f"{self.method} {self.path}"


def all_routes():
    for app in (build_api(None), build_pages(None)):
        for found in iter_route_contexts(app.routes):
            route = found.original_route
            if isinstance(route, PageRoute):
                yield Route(*found.methods, found.path_format, {*route.query_names}, {*route.form_names}, True)
            elif hasattr(route, "dependant"):
                model = route.body_field and route.body_field.field_info.annotation
                fields = {*getattr(model, "model_fields", ())}
                yield Route(*found.methods, found.path_format, {*query_parameters(route)}, fields, False)


ROUTES = [route for route in all_routes() if not LOGINS.search(route.path) and "openapi" not in route.path]
READS = [route for route in ROUTES if route.method == "GET"]
WRITES = [route for route in ROUTES if route.method != "GET"]


class Person:
    """Someone with a key, a login and a browser."""

    def __init__(self, gateway, name, key=None):
        self.client = httpx2.Client(base_url=gateway.url, trust_env=False, timeout=60)
        self.client.post("/login", data={"name": name, "password": PASSWORD})
        self.form_token = re.search(r'name="form_token" value="(\w+)"', self.client.get("/account").text)[1]
        self.login = bearer(log_in(gateway, name).json()["token"])
        self.key = bearer(key or self.new_key("tool").json()["key"])

    def new_key(self, name):
        return self.client.post("/api/api-keys", json={"name": name}, headers=self.login)

    def close(self):
        self.client.close()

    def ask(self, route, ids, **given):
        known = values(route, ids)
        params = {name: known[name] for name in route.parameters & known.keys()}
        if "workspace" in given:
            given |= dict.fromkeys(OF_TWO_RUNS, given["workspace"])
        params |= {name: value for name, value in given.items() if name in route.parameters}
        path, body = route.path.format(**known), BODIES.get(str(route), {})
        if "workspace" in route.fields and "workspace" in given:
            body = body | {"workspace": given["workspace"]}
        if route.is_page:
            form = None if route.method == "GET" else body | {"form_token": self.form_token}
            return self.client.request(route.method, path, params=params, data=form)
        body = request_for(ids["archive"]) if path.endswith("execute-tasks") else body
        headers = self.login if route.method != "GET" and route.path.startswith("/api/") else self.key
        return self.client.request(route.method, path, params=params, json=body, headers=headers)


def lead_of(gateway, workspace):
    """A lead. Only their login has the role, so it stands in for their key."""
    name = add_member(gateway, f"{workspace}-lead", role="lead", workspace=workspace, password=PASSWORD)
    token = log_in(gateway, name).json()["token"]
    return Person(gateway, name, token)


def values(route, ids):
    """What to put in a route's path and in its required parameters."""
    path = route.path
    name = "ci" if "keys" in path else ids["workspace"] if "workspace" in path else ids["member"]
    is_of_a_job = re.search("artifact|cancel|report", path)
    page_id = ids["request_id"] if path.startswith("/logs") else ids["job_id"] if is_of_a_job else "nightly"
    same = {"run_id": "nightly", "a": "nightly", "b": "thread", "seq": 1, "path": "job.json", "part": "row"}
    same["month"] = "2025-11" if path.endswith("/close") else MONTH
    same |= {"from": 1, "hold_id": 1} | ({"after_id": 0} if path == "/logs/tail" else {})
    same |= {"provider": "mock"} if "reconcile" in path else {}
    same |= {"tag": "project=atlas"} if "budgets" in path else {}
    if path.startswith(EXTERNAL_JOBS):
        return {"job_id": ids["external_job_id"], "trial_name": "first"}
    return same | {key: ids[key] for key in ("request_id", "job_id", "system_id")} | {"name": name, "id": page_id}


def fill(gateway, workspace):
    """Make a workspace with one of everything. Whatever need not be the same in both has the workspace's name in it."""
    gateway.http.post("/api/workspaces", json={"name": workspace}).raise_for_status()
    member = Person(gateway, add_member(gateway, f"{workspace}-member", workspace=workspace, password=PASSWORD))
    key = member.new_key("ci").raise_for_status().json()["key"]
    gateway.http.put("/api/budgets", json=BUDGET | {"workspace": workspace}).raise_for_status()
    headers = bearer(key) | IN_THE_RUN
    archive = upload(gateway, b"PK", headers)
    job = ended(gateway, submit(gateway, archive, headers=headers | {"idempotency-key": "once"}, task_slug=workspace))
    gateway.http.post("/v1/logs/batch", json=[RECORD | {"agent": workspace}], headers=headers).raise_for_status()
    system = gateway.http.post("/v1/systems", json={"name": "app"}, params={"workspace": workspace}).json()
    call = CHAT.call(gateway, headers=headers, messages=[{"role": "user", "content": f"A prompt of {workspace}"}])
    score = {"run": "nightly", "name": f"{workspace}-score", "value": 1, "comment": workspace}
    gateway.row(call)
    gateway.http.post("/api/scores", json=score, headers=member.login).raise_for_status()
    ids = {"workspace": workspace, "member": f"{workspace}-member", "archive": archive, "job_id": job["job_id"]}
    ids["external_job_id"] = use_external_job(gateway.http, workspace, member.key)
    return member, key, ids | {"system_id": system["id"], "request_id": gateway.row(call)["request_id"]}


def shown(reply):
    is_archive = reply.content.startswith(b"\x1f\x8b")
    return reply.status_code, "" if is_archive else CHANGING.sub("", reply.text)


def view(member, admin, ids, other):
    """Everything that can be read about a workspace: by its member or lead, and by an admin who names it."""
    seen = {}
    for route in READS:
        filters = [{name: FILTERS[name]} for name in sorted(route.parameters & FILTERS.keys())]
        asked = [(member, each) for each in ({}, *(filters if admin else size(filters[:1], full=filters)))]
        if admin and route.parameters & {"workspace", *OF_TWO_RUNS}:
            named = {"workspace": ids["workspace"]}
            asked += [(admin, named | ({"run": "nightly", "bodies": True} if "bundle" in route.path else {}))]
            asked += [(admin, named | {"run": "nightly"})] * ("run" in route.parameters)
        for person, given in asked:
            status, text = shown(person.ask(route, ids, **given))
            assert status in (200, 303, 403), f"{route} {given} is not covered: {text[-600:]}"
            if person is admin:  # who is offered every workspace
                text = re.sub(r'<option .*</option>|<nav class="segments chooser"(?s:.*?)</nav>', "", text)
            assert other not in text, f"{route} {given} shows {other}"
            seen[f"{route} {given}"] = status, None if LEDGER.search(route.path) else text
    return seen


def assert_same(before, after):
    changes = {
        request: [line[:300] for line in unified_diff(*(split(each[request]) for each in (before, after)), n=0)]
        for request in before
        if before[request] != after[request]
    }
    assert not changes, pformat(changes, width=300)


def split(response):
    return re.split("[\n,]", f"{response[0]},{response[1]}")


def assert_undetectable(person, ids):
    """Another workspace's name and ids get the same response as ones that do not exist."""
    made_up = {name: value[:-4] + "0000" for name, value in ids.items()}
    any_id = re.compile("|".join(map(re.escape, sorted(ids.values(), key=len, reverse=True))))
    for route in ROUTES:
        if "{" in route.path or route.parameters & {"workspace", "id", "name", *OF_TWO_RUNS} or "execute" in route.path:
            real, unreal = (shown(person.ask(route, each, workspace=each["workspace"])) for each in (ids, made_up))
            text = any_id.sub(lambda found: found[0][:-4] + "0000", real[1])
            assert real[0] == unreal[0], route
            if not LEDGER.search(route.path):
                assert_same({str(route): unreal}, {str(route): (real[0], text)})


def change_everything(member, admin, ids, other):
    """Make every change to a workspace: as its member, and as an admin who names it."""
    uncovered = {}
    for route in WRITES:
        takes_workspace = "workspace" in route.parameters or "/erase" in route.path
        for person, given in [(member, {}), *[(admin, {"workspace": ids["workspace"]})] * takes_workspace]:
            if "budgets" in route.path:
                admin.client.put("/api/budgets", json=BUDGET | {"workspace": ids["workspace"]}, headers=admin.key)
            if "keys" in route.path:
                member.new_key("ci")  # in case it was revoked
            status, text = shown(person.ask(route, ids, **given))
            assert other not in text, route
            if status in (400, 404, 422, 500) and not TRACING.search(route.path):
                uncovered[str(route)] = text[-400:]
    assert not uncovered, pformat(uncovered, width=500)


def change_as_lead(lead, ids, other):
    """Try every change as a lead, and return those that their role allows."""
    allowed = set()
    for route in WRITES:
        if "budgets" in route.path:
            lead.client.put("/api/budgets", json=BUDGET, headers=lead.login).raise_for_status()
        if "keys" in route.path:  # in case it was revoked, or the member was deactivated
            lead.client.post("/api/api-keys", json={"name": "ci", "member": ids["member"]}, headers=lead.login)
        status, text = shown(lead.ask(route, ids))
        assert other not in text, route
        assert status != 500, route
        if status != 403:
            allowed.add(str(route))
    return allowed


def test_a_route_that_takes_a_run_or_a_key_takes_its_workspace():
    assert len(READS) > 75
    assert len(WRITES) > 50
    for route in ROUTES:
        names = {*route.parameters, *route.fields, *re.findall(r"\{(\w+)", route.path)}
        is_of_a_key = "keys/" in route.path and "name" in names - route.fields
        if is_of_a_key or names & {"run", "run_id", "api_key"}:
            assert "workspace" in names, route


@pytest.fixture(scope="module")
def admin(any_gateway, provider_server):
    provider_server.script = CHAT.script
    with closing(
        Person(any_gateway, add_member(any_gateway, "boss", role="admin", password=PASSWORD), ADMIN_KEY)
    ) as boss:
        yield boss


@pytest.mark.postgresql_at_full_size
def test_neither_workspace_can_read_detect_or_change_the_other(any_gateway, admin):
    gateway = any_gateway
    alice, _, alpha = fill(gateway, "alpha")
    lead = lead_of(gateway, "alpha")
    alone, led_alone = view(alice, admin, alpha, "omega"), view(lead, None, alpha, "omega")
    oscar, oscars_key, omega = fill(gateway, "omega")
    with closing(alice), closing(oscar), closing(lead):
        assert_same(alone, view(alice, admin, alpha, "omega"))
        untouched = view(oscar, admin, omega, "alpha")

        assert_undetectable(alice, omega)
        assert alpha["request_id"] in led_alone["GET /api/logs {}"][1]
        assert_same(led_alone, view(lead, None, alpha, "omega"))
        assert_undetectable(lead, omega)

        change_everything(alice, admin, alpha, "omega")
        gateway.http.post("/api/runs/nightly/stop", params={"workspace": "alpha"}).raise_for_status()
        assert CHAT.call(gateway, headers=alice.key | IN_THE_RUN).status_code == 403
        allowed = change_as_lead(lead, alpha, "omega")
        assert {"PATCH /api/members/{name}", "POST /keys/rotate", "DELETE /api/budgets"} <= allowed
        assert [route for route in allowed if not OF_A_LEAD.match(route.split()[1])] == []
        assert_same(untouched, view(oscar, admin, omega, "alpha"))
        assert CHAT.call(gateway, oscars_key, IN_THE_RUN).status_code == 200
