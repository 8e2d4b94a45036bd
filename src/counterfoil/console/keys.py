"""Keys, with their limits and their spend."""

from fastapi import Response

from counterfoil.api.context import TheDesk
from counterfoil.api.rules import Rule
from counterfoil.clock import iso, now_us
from counterfoil.console.editing import Field, altered, choice
from counterfoil.console.guard import pages_for
from counterfoil.console.holders import BUDGET, Listed, one_with_spend, sheet_of
from counterfoil.console.page import ThePage
from counterfoil.console.wording import link
from counterfoil.services.desk import Desk
from counterfoil.services.keys import KeyService
from counterfoil.services.members import MemberService
from counterfoil.services.shapes import KeyChange, NewKey

readers, owners, admins = ROUTERS = pages_for(Rule.OWN), pages_for(Rule.KEY_OWNER), pages_for(Rule.ADMIN)

_NAME = Field("name", "Name")
_ADMIN = Field("is_admin", "Admin key", "switch", "It can manage this install. Only an admin can have one.")
_LIMITS = (
    Field("run_budget_usd", "Dollars for each run", "decimal", "A correlation id or an agent session.", "No limit"),
    Field("rate_limit_rpm", "Calls a minute", "whole", blank="No limit"),
    Field("expires_at", "Expires (UTC)", "time"),
    Field("tags", "Tags", "lines", "One on each line."),
    Field(
        "allowed_models",
        "Allowed models",
        "allowed",
        "A name or a glob on each line. A lone hyphen allows none.",
        "All",
    ),
    Field(
        "allowed_mcp_servers", "Allowed MCP servers", "allowed", "One on each line. A lone hyphen allows none.", "All"
    ),
)


@readers.get("/keys")
def list_keys(page: ThePage, desk: TheDesk) -> Response:
    listed = page.checked(Listed, page.query)
    keys = sheet_of(KeyService(desk), page, listed.find, listed.start)
    return page.render("keys/list.html", keys=keys, now=iso(now_us()), own=_new(desk), budget=BUDGET, limits=_LIMITS)


@readers.get("/keys/view")
def view_key(name: str, page: ThePage, desk: TheDesk) -> Response:
    key, own = one_with_spend(KeyService(desk), page, name), (_NAME, _ADMIN) if desk.caller.is_admin else (_NAME,)
    return page.render("keys/view.html", key=key, now=iso(now_us()), own=own, budget=BUDGET, limits=_LIMITS)


@owners.post("/keys/create")
def create_key(page: ThePage, desk: TheDesk) -> Response:
    new = page.checked(NewKey, altered(page.form, _new(desk), BUDGET, _LIMITS))
    return page.show("keys/secret.html", key=KeyService(desk).create(new))


@owners.post("/keys/change")
def change_key(name: str, page: ThePage, desk: TheDesk) -> Response:
    if changes := altered(page.form, (_NAME, _ADMIN), BUDGET, _LIMITS):
        name = KeyService(desk).update(name, page.checked(KeyChange, changes))["name"]
    return page.go(_saved(name))


@owners.post("/keys/rotate")
def rotate_key(name: str, page: ThePage, desk: TheDesk) -> Response:
    return page.show("keys/secret.html", key=KeyService(desk).rotate(name))


@owners.post("/keys/stop")
def stop_key(name: str, page: ThePage, desk: TheDesk) -> Response:
    KeyService(desk).stop(name)
    return page.go(_saved(name))


@owners.post("/keys/resume")
def resume_key(name: str, page: ThePage, desk: TheDesk) -> Response:
    KeyService(desk).update(name, KeyChange(is_active=True))
    return page.go(_saved(name))


@owners.post("/keys/revoke")
def revoke_key(name: str, page: ThePage, desk: TheDesk) -> Response:
    KeyService(desk).revoke(name)
    return page.go("/keys?saved=1")


@admins.post("/keys/reset")
def reset_key_budget(name: str, page: ThePage, desk: TheDesk) -> Response:
    KeyService(desk).reset_budget(name)
    return page.go(_saved(name))


def _new(desk: Desk) -> tuple[Field, ...]:
    if not desk.caller.is_admin:
        return (_NAME,)
    members = (member["name"] for member in MemberService(desk).listing() if member["is_active"])
    return _NAME, choice("member", "Member", members), _ADMIN


def _saved(name: str) -> str:
    return link("/keys/view", name=name, saved=1)
