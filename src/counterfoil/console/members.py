"""Members and their workspaces."""

from fastapi import Response

from counterfoil.api.context import TheDesk
from counterfoil.api.rules import Rule
from counterfoil.console.editing import Field, altered, choice
from counterfoil.console.guard import pages_for
from counterfoil.console.holders import BUDGET, Listed, one_with_spend, sheet_of
from counterfoil.console.page import ThePage
from counterfoil.console.wording import link
from counterfoil.services.desk import Desk
from counterfoil.services.members import MemberService
from counterfoil.services.shapes import MemberChange, NewMember, NewWorkspace, WorkspaceChange
from counterfoil.services.workspaces import WorkspaceService

overseers, admins = ROUTERS = pages_for(Rule.OVERSEER), pages_for(Rule.ADMIN)

_NAME = (Field("name", "Name"),)
_QUOTA = (Field("run_quota", "Jobs at once", "whole", blank="As in the config file"),)


@overseers.get("/members")
def list_members(page: ThePage, desk: TheDesk) -> Response:
    listed = page.checked(Listed, page.query)
    return page.render(
        "members/list.html",
        members=sheet_of(MemberService(desk), page, listed.find, listed.start),
        workspaces=sheet_of(WorkspaceService(desk), page, listed.find, listed.workspaces_start),
        of_member=_NAME + _standing(desk),
        of_workspace=_NAME + _QUOTA,
        budget=BUDGET,
    )


@overseers.get("/members/view")
def view_member(name: str, page: ThePage, desk: TheDesk) -> Response:
    member = one_with_spend(MemberService(desk), page, name)
    return page.render("members/member.html", member=member, own=_standing(desk), budget=BUDGET)


@admins.post("/members/create")
def create_member(page: ThePage, desk: TheDesk) -> Response:
    MemberService(desk).create(page.checked(NewMember, altered(page.form, _NAME, _standing(desk), BUDGET)))
    return page.go("/members?saved=1")


@admins.post("/members/change")
def change_member(name: str, page: ThePage, desk: TheDesk) -> Response:
    return _changed(name, page, desk, altered(page.form, _standing(desk), BUDGET))


@admins.post("/members/deactivate")
def deactivate_member(name: str, page: ThePage, desk: TheDesk) -> Response:
    return _changed(name, page, desk, {"is_active": False})


@admins.post("/members/activate")
def activate_member(name: str, page: ThePage, desk: TheDesk) -> Response:
    return _changed(name, page, desk, {"is_active": True})


@admins.post("/members/remove-password")
def remove_password(name: str, page: ThePage, desk: TheDesk) -> Response:
    return _changed(name, page, desk, {"password": None})


@admins.post("/members/reset")
def reset_member_budget(name: str, page: ThePage, desk: TheDesk) -> Response:
    MemberService(desk).reset_budget(name)
    return page.go(link("/members/view", name=name, saved=1))


@overseers.get("/members/workspace")
def view_workspace(name: str, page: ThePage, desk: TheDesk) -> Response:
    workspace = one_with_spend(WorkspaceService(desk), page, name)
    return page.render("members/workspace.html", workspace=workspace, own=_QUOTA, budget=BUDGET)


@admins.post("/members/workspace/create")
def create_workspace(page: ThePage, desk: TheDesk) -> Response:
    WorkspaceService(desk).create(page.checked(NewWorkspace, altered(page.form, _NAME, _QUOTA, BUDGET)))
    return page.go("/members?saved=1")


@admins.post("/members/workspace/change")
def change_workspace(name: str, page: ThePage, desk: TheDesk) -> Response:
    if changes := altered(page.form, _QUOTA, BUDGET):
        WorkspaceService(desk).update(name, page.checked(WorkspaceChange, changes))
    return page.go(link("/members/workspace", name=name, saved=1))


@admins.post("/members/workspace/reset")
def reset_workspace_budget(name: str, page: ThePage, desk: TheDesk) -> Response:
    WorkspaceService(desk).reset_budget(name)
    return page.go(link("/members/workspace", name=name, saved=1))


def _standing(desk: Desk) -> tuple[Field, ...]:
    return (
        choice("role", "Role", ("member", "auditor", "admin"), "An auditor reads everything, and changes nothing."),
        choice("workspace", "Workspace", (each["name"] for each in WorkspaceService(desk).listing())),
        Field("password", "New password", "password", "At least 8 characters. They need one to sign in."),
    )


def _changed(name: str, page: ThePage, desk: Desk, changes: dict[str, object]) -> Response:
    if changes:
        MemberService(desk).update(name, page.checked(MemberChange, changes))
    return page.go(link("/members/view", name=name, saved=1))
