"""Each form is sent in the browser, and its like to the API of a twin. The two audit logs must then agree."""

import csv
import json
import re
from dataclasses import dataclass
from urllib.parse import urlencode

import pytest
from playwright.sync_api import expect

from counterfoil.store.database import open_database
from tests.support.browser import HOSTILE, HOSTILE_NAME
from tests.support.budgets import MODELS, dime, spend_of, uses_its_limit
from tests.support.gateway import PROVIDER_KEY, Gateway, config_for
from tests.support.ledger import by_hand, verified_bundle
from tests.support.otlp import SECRET_KEY
from tests.support.people import PASSWORD, bearer, log_in, logged_in
from tests.support.sdk_records import sent

ROLES = {"boss": "admin", "ada": "member", "otto": "auditor"}
EXTRA = """
[tracing]
allow_hosts = ["127.0.0.1"]
[security]
allow_key_reveal = true
[mcp_servers.docs]
url = "{origin}/mcp"
[models.odd]
providers = [{{ name = "mock", model = '''{hostile}''' }}]
"""
COMPARED = ("user_identity", "auth_method", "event_type", "action_category", "resource_type", "resource_id", "outcome")


@dataclass
class Twins:
    shown: Gateway
    asked: Gateway
    logins: dict

    def __iter__(self):
        return iter((self.shown, self.asked))

    def ask(self, who, route, body=None, **params):
        method, path = route.replace("NAME", HOSTILE_NAME.replace("#", "%23")).split(" ", 1)
        return self.asked.http.request(method, path, json=body, params=params, headers=self.logins[who])

    def agree(self, who, route, body=None, **params):
        """Once the API has done this too, the newest audit rows are alike."""
        self.ask(who, route, body, **params).raise_for_status()
        by_form, by_api = map(newest_deed, self)
        assert by_form == by_api
        assert by_form["user_identity"] == who


def newest_deed(gateway):
    rows = gateway.http.get("/api/logs?log_type=audit&outcome=success&limit=10").json()["items"]
    row = next(row for row in rows if row["log_metadata"]["operation"] not in ("logs.purge", "member.log_in"))
    details = re.sub(r"(reset_at', 'from': None, 'to': )'.*?'", r"\1", str(row["log_metadata"]))
    return {name: row[name] for name in COMPARED} | {"details": details}


@pytest.fixture(scope="module")
def twins(provider_server, tmp_path_factory):
    config = config_for(provider_server.url, MODELS + EXTRA.format(origin=provider_server.origin, hostile=HOSTILE))
    with (
        Gateway(tmp_path_factory.mktemp("shown"), config) as shown,
        Gateway(tmp_path_factory.mktemp("asked"), config) as asked,
    ):
        provider_server.script = uses_its_limit
        for gateway in (shown, asked):
            logins = {name: logged_in(gateway, name, role=role) for name, role in ROLES.items()}
            hers, not_hers = gateway.new_key("hers", member="ada", budget_usd=1), gateway.new_key("not-hers")
            assert dime(gateway, hers, run=HOSTILE_NAME).is_success
            assert dime(gateway, not_hers, model=HOSTILE).is_success
            assert gateway.http.post("/v1/logs/batch", json=[sent()], headers=bearer(hers)).is_success
            spend_of(gateway, "not-hers", 1)
        yield Twins(shown, asked, logins)


def opened(visit, twins, who, address):
    page = visit(twins.shown, who, viewport={"width": 390, "height": 800})
    page.goto(address)
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    return page


def fill(place, **fields):
    for name, value in fields.items():
        field = place.locator(f"[name={name}]")
        if isinstance(value, bool):
            field.set_checked(value)
        elif isinstance(value, list):
            field.select_option(value)
        else:
            field.fill(value)


def press(place, button, **fields):
    fill(place, **fields)
    place.get_by_role("button", name=button, exact=True).click()


def save(page, button="Save", place="main", **fields):
    with page.expect_navigation(url=re.compile("saved=1")):
        press(page.locator(place), button, **fields)


def refused(place, button, reason, **fields):
    press(place, button, **fields)
    expect(place.locator(".form-error:visible")).to_contain_text(reason)


def dialog_of(page, button):
    press(page, button)
    dialog = page.locator("dialog[open]")
    for summary in dialog.locator("summary").all():
        summary.click()
    return dialog


def download(page, place, **fields):
    fill(page.locator(place), **fields)
    with page.expect_download() as downloading:
        page.locator(f"{place} :is(button, a):has(svg)").click()
    return downloading.value.path().read_bytes()


def test_a_member_manages_their_own_keys(twins, visit):
    page = opened(visit, twins, "ada", "/keys")
    expect(page.locator("tbody tr")).to_have_text([re.compile(r"hers\s+active.*\$0.10 of \$1.00 in all", re.DOTALL)])
    dialog = dialog_of(page, "New key")
    refused(dialog, "Create key", "Budget usd:", name=HOSTILE_NAME, budget_usd="ten")
    limits = {"tags": f"{HOSTILE}\n\nweb", "allowed_mcp_servers": "-", "expires_at": "2099-01-02T03:04"}
    press(dialog, "Create key", budget_usd="2.50", budget_period=["weekly"], **limits)
    first = dialog.locator("pre").text_content()
    limits = {"tags": [HOSTILE, "web"], "allowed_mcp_servers": [], "expires_at": "2099-01-02T03:04:00Z"}
    twins.agree(
        "ada", "POST /api/api-keys", {"name": HOSTILE_NAME, "budget_usd": 2.5, "budget_period": "weekly"} | limits
    )
    dialog.get_by_role("link", name="Done").click()
    expect(page.locator("h1")).to_have_text(HOSTILE_NAME)
    expect(page.locator("[name=tags]")).to_have_value(f"{HOSTILE}\nweb")

    # What was changed elsewhere since the page was loaded stays.
    change = twins.ask("ada", "PATCH /api/api-keys/NAME", {"rate_limit_rpm": 9}).request.url.raw_path.decode()
    twins.shown.http.patch(
        change, json={"rate_limit_rpm": 9}, headers=bearer(log_in(twins.shown, "ada").json()["token"])
    )
    save(page, budget_usd="", allowed_models="dime")
    twins.agree("ada", "PATCH /api/api-keys/NAME", {"budget_usd": None, "allowed_models": ["dime"]})
    save(page, "Stop")
    twins.agree("ada", "POST /api/api-keys/NAME/stop")
    save(page, "Resume")
    twins.agree("ada", "PATCH /api/api-keys/NAME", {"is_active": True})
    press(dialog_of(page, "Rotate"), "Make a new secret")
    second = page.locator("dialog pre").text_content()
    twins.agree("ada", "POST /api/api-keys/NAME/rotate")
    assert [twins.shown.http.get("/api/auth/me", headers=bearer(key)).status_code for key in (first, second)] == [
        401,
        200,
    ]
    with page.expect_navigation():
        page.keyboard.press("Escape")
    save(page, "Revoke")
    twins.agree("ada", "DELETE /api/api-keys/NAME")

    page.keyboard.press("j")
    page.keyboard.press("Enter")
    expect(page.locator("main")).to_contain_text("only an admin may change it")
    expect(page.locator("[name=budget_usd]")).to_be_disabled()


def test_an_admin_manages_workspaces_members_and_their_keys(twins, visit):
    page = opened(visit, twins, "boss", "/members")
    dialog_of(page, "New workspace")
    save(page, "Create workspace", "dialog[open]", name=HOSTILE_NAME, budget_usd="50")
    twins.agree("boss", "POST /api/workspaces", {"name": HOSTILE_NAME, "budget_usd": 50})
    refused(dialog_of(page, "New member"), "Create member", "exists already", name="ada")
    new = {"name": HOSTILE_NAME, "password": PASSWORD, "budget_usd": "5"}
    save(page, "Create member", "dialog[open]", workspace=[HOSTILE_NAME], **new)
    twins.agree("boss", "POST /api/members", new | {"workspace": HOSTILE_NAME})
    workspace = page.get_by_role("link", name=HOSTILE_NAME).last.get_attribute("href")

    page.get_by_role("link", name=HOSTILE_NAME).first.click()
    save(page, role=["auditor"], budget_mode=["soft"])
    twins.agree("boss", "PATCH /api/members/NAME", {"role": "auditor", "budget_mode": "soft"})
    save(page, "Reset the budget")
    twins.agree("boss", "POST /api/members/NAME/budget/reset")
    steps = {
        "Remove the password": {"password": None},
        "Deactivate": {"is_active": False},
        "Activate": {"is_active": True},
    }
    for button, change in steps.items():
        save(page, button)
        twins.agree("boss", "PATCH /api/members/NAME", change)

    page.goto(workspace)
    save(page, run_quota="3")
    twins.agree("boss", "PATCH /api/workspaces/NAME", {"run_quota": 3})
    save(page, "Reset the budget")
    twins.agree("boss", "POST /api/workspaces/NAME/budget/reset")
    page.get_by_role("link", name="Policy").click()
    save(page, sdk_enforcement=["block"], pii_detection=False)
    expect(page.locator("h2").first).to_have_text(f"SDK records in {HOSTILE_NAME}")
    twins.agree(
        "boss", "PUT /v1/policies", {"sdk_enforcement": "block", "pii_detection": False}, workspace=HOSTILE_NAME
    )

    page.goto("/keys")
    expect(page.locator("tr", has_text="not-hers")).to_contain_text("unknown")
    dialog = dialog_of(page, "New key")
    refused(dialog, "Create key", "Only an admin can have", name="given", member=["ada"], is_admin=True)
    press(dialog, "Create key", is_admin=False)
    expect(dialog).to_contain_text("not shown again")
    twins.agree("boss", "POST /api/api-keys", {"name": "given", "member": "ada"})
    page.goto("/keys/view?name=hers")
    save(page, "Reset the budget")
    twins.agree("boss", "POST /api/api-keys/hers/budget/reset")
    expect(page.locator(".stats b")).to_contain_text(["1", "$0.10", "$1.00", "Never"])


def test_a_member_exports_their_own_and_sets_their_tracing(twins, visit, provider):
    page = opened(visit, twins, "ada", "/evidence")
    assert [row["api_key_name"] for row in csv.DictReader(download(page, "#export").decode().splitlines())] == ["hers"]
    press(page.locator("#sdk"), "Verify Integrity")
    expect(page.locator("#sdk .notice")).to_have_text("Intact. Checked 1 record.")
    expect(page.locator("#audit, #bundle")).to_have_count(0)

    page.goto("/settings")
    langfuse = {"host": provider.origin, "public_key": "pk-\"'><script>alert(1)</script>", "secret_key": SECRET_KEY}
    refused(page, "Save", "is needed the first time", host=provider.origin)
    save(page, **langfuse)
    twins.agree("ada", "PUT /api/members/ada/tracing", langfuse)
    assert SECRET_KEY not in page.content()
    save(page, enabled=False)
    twins.agree("ada", "PUT /api/members/ada/tracing", {"enabled": False})
    save(page, "Forget this Langfuse")
    twins.agree("ada", "DELETE /api/members/ada/tracing")


def test_an_auditor_takes_evidence_away(twins, visit):
    filters = {"log_type": "endpoint", "search": "hers", "run": HOSTILE_NAME}
    page = opened(visit, twins, "otto", f"/logs?{urlencode(filters)}")
    page.get_by_role("link", name="Export").click()
    [line] = download(page, "#export", format=["jsonl-with-bodies"]).splitlines()
    assert b"Hi there" in line
    twins.agree("otto", "GET /api/logs/export", format="jsonl", bodies=True, **filters)
    assert "hers" not in newest_deed(twins.shown)["details"]
    verified_bundle(bundle := download(page, "#bundle", bodies=True))
    twins.agree("otto", "GET /api/ledger/bundle", run=HOSTILE_NAME, bodies=True)
    press(page.locator("#sdk"), "Verify Integrity")
    assert json.loads(download(page, "#sdk"))["count"] == 1
    twins.agree("otto", "GET /v1/logs/export", workspace="default")
    key = download(page, "#verifier-key")
    assert key in bundle
    assert download(page, "#checkpoint").startswith(key.partition(b"+")[0])
    assert page.request.get("/evidence/bundle", headers={"sec-fetch-site": "cross-site"}).status == 403
    assert "No record has that" in page.request.get("/evidence/bundle?run=none").text()

    audit = page.locator("#audit")
    refused(audit, "Verify Integrity", "ends before it starts", start_sequence="2", end_sequence="1")
    press(audit, "Verify Integrity", end_sequence="4")
    expect(audit.locator(".notice")).to_have_text("Intact. Checked 3 audit rows.")
    database = open_database(twins.shown.data_dir, None, create=False)
    by_hand(database, "UPDATE request_logs SET client_ip = 'elsewhere' WHERE sequence_number = 3")
    database.close()
    press(audit, "Verify Integrity")
    expect(audit).to_contain_text(re.compile(r"Broken\. Found 1 fault\.\s+Row 3"))


def test_each_role_is_offered_and_allowed_only_its_own(twins, visit):
    overseen = ["/members", "/members/view?name=ada", "/members/workspace?name=default", "/providers"]
    of_admins = ["keys/reset", "providers/reload", "providers/reveal-key"]
    of_admins += [
        f"members/{verb}" for verb in ("create", "change", "reset", "deactivate", "activate", "remove-password")
    ]
    of_admins += [f"members/workspace/{verb}" for verb in ("create", "change", "reset")]
    of_admins += [f"settings/{verb}" for verb in ("logging", "sweep", "clean-up", "erase", "policy")]
    of_owners = [f"keys/{verb}" for verb in ("create", "change", "rotate", "stop", "resume", "revoke")]

    def statuses(page, paths):
        token = {"form_token": page.locator("[name=form_token]").first.input_value()}
        return {page.request.post(f"/{path}?name=not-hers", form=token).status for path in paths}

    member = opened(visit, twins, "ada", "/settings/policy")
    expect(member.locator("main :is(button, input, select):enabled:visible")).to_have_count(0)
    assert statuses(member, [*of_admins, "evidence/verify"]) == {403}
    assert statuses(member, of_owners[2:]) == {404}
    assert {member.request.get(path).status for path in [*overseen, "/evidence/bundle"]} == {403}
    assert len(member.request.get("/evidence/export?log_type=audit").text().splitlines()) == 1
    assert member.request.get("/keys/view?name=not-hers").status == 404

    auditor = opened(visit, twins, "otto", "/settings")
    assert statuses(auditor, [*of_admins, *of_owners, "settings/tracing", "settings/tracing/forget"]) == {403}
    for path in [*overseen, "/keys", "/keys/view?name=not-hers", "/settings"]:
        reply = auditor.request.get(path)
        assert (reply.status, re.findall("<button class=", reply.text().partition("<main")[2])) == (200, []), path


def test_an_admin_manages_the_log(twins, visit):
    page = opened(visit, twins, "boss", "/settings")
    expect(page.get_by_label("Pinned by the config file")).to_have_attribute("name", "log_input_output")
    expect(page.locator("[name=log_input_output]")).to_be_disabled()
    refused(page, "Save", "a number from 0 to 1", sampling_rate="nan")
    save(page, sampling_rate="0.5", sensitive_keys=HOSTILE, log_raw_stream=True, audit_retention_days="")
    expect(page.locator("[name=sensitive_keys]")).to_have_value(HOSTILE)
    changes = {"sampling_rate": 0.5, "sensitive_keys": HOSTILE, "log_raw_stream": True, "audit_retention_days": None}
    twins.agree("boss", "PUT /api/config/server/logging", changes)

    press(page, "Sweep now")
    expect(page.locator("#sweep .notice")).to_have_text("Nothing was past its retention.")
    twins.agree("boss", "POST /api/logs/sweep")
    press(page, "Erase", kind=["run"], which=HOSTILE_NAME)
    expect(page.locator("#erase .notice")).to_contain_text("Erased the bodies of 1 call.")
    twins.agree("boss", "POST /api/logs/erase", {"run": HOSTILE_NAME})
    press(page, "Clean up", older_than_days="0")
    expect(page.locator("#clean-up .notice")).to_have_text("Deleted 2 rows.")
    twins.agree("boss", "DELETE /api/logs/cleanup", older_than_days=0)


def test_providers_show_their_health_and_the_config_file_its_mistake(twins, visit, provider):
    provider.replies({"error": {"message": HOSTILE}}, status=503)
    assert dime(twins.shown, None).status_code == 503
    page = opened(visit, twins, "boss", "/providers")
    expect(page.locator("main section").first).to_contain_text(re.compile(r"mock failing.*status 503", re.DOTALL))
    expect(page.locator("dl").first).to_contain_text(f"sent as {HOSTILE}")
    expect(page.locator("tbody tr")).to_contain_text(re.compile(r"docs\s+unknown"))
    assert PROVIDER_KEY not in page.content()
    press(page, "Reveal the key")
    expect(page.locator("pre")).to_have_text(PROVIDER_KEY)
    twins.agree("boss", "POST /api/config/providers/mock/reveal-key")

    file = twins.shown.folder / "counterfoil.toml"
    config = file.read_text()
    file.write_text(f"'<img src=x onerror=alert(1)>' = 1\n{config}")
    refused(page, "Reload", "<img src=x")
    file.write_text(config)
    save(page, "Reload")
    twins.agree("boss", "POST /api/config/reload")
    expect(page.locator(".notice.bad")).to_have_count(0)
