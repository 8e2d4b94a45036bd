"""Members and their workspaces."""

from fastapi import Response

from counterfoil.access.context import ServiceContext
from counterfoil.admin.members import MemberService, WorkspaceService
from counterfoil.admin.schemas import MemberChange, NewMember, NewWorkspace, WorkspaceChange
from counterfoil.api.context import ContextDep
from counterfoil.api.permissions import Rule
from counterfoil.console.editing import Field, altered, choice
from counterfoil.console.formatting import link
from counterfoil.console.guard import pages_for
from counterfoil.console.owners import BUDGET, OwnerListQuery, one_with_spend, sheet_of
from counterfoil.console.page import ThePage

overseers, admins = ROUTERS = pages_for(Rule.OVERSEER), pages_for(Rule.ADMIN)

_NAME = (Field("name", "Name"),)
_QUOTA = (Field("run_quota", "Jobs at once", "whole", blank="As in the config file"),)


@overseers.get("/members")
def list_members(page: ThePage, context: ContextDep) -> Response:
    listed = page.checked(OwnerListQuery, page.query)
    return page.render(
        "members/list.html",
        members=sheet_of(MemberService(context), page, listed.find, listed.start),
        workspaces=sheet_of(WorkspaceService(context), page, listed.find, listed.workspaces_start),
        of_member=_NAME + _standing(context),
        of_workspace=_NAME + _QUOTA,
        budget=BUDGET,
    )


@overseers.get("/members/view")
def view_member(name: str, page: ThePage, context: ContextDep) -> Response:
    member = one_with_spend(MemberService(context), page, name)
    return page.render("members/member.html", member=member, own=_standing(context), budget=BUDGET)


@admins.post("/members/create")
def create_member(page: ThePage, context: ContextDep) -> Response:
    MemberService(context).create(page.checked(NewMember, altered(page.form, _NAME, _standing(context), BUDGET)))
    return page.go("/members?saved=1")


@admins.post("/members/change")
def change_member(name: str, page: ThePage, context: ContextDep) -> Response:
    return _changed(name, page, context, altered(page.form, _standing(context), BUDGET))


@admins.post("/members/deactivate")
def deactivate_member(name: str, page: ThePage, context: ContextDep) -> Response:
    return _changed(name, page, context, {"is_active": False})


@admins.post("/members/activate")
def activate_member(name: str, page: ThePage, context: ContextDep) -> Response:
    return _changed(name, page, context, {"is_active": True})


@admins.post("/members/remove-password")
def remove_password(name: str, page: ThePage, context: ContextDep) -> Response:
    return _changed(name, page, context, {"password": None})


@admins.post("/members/reset")
def reset_member_budget(name: str, page: ThePage, context: ContextDep) -> Response:
    MemberService(context).reset_budget(name)
    return page.go(link("/members/view", name=name, saved=1))


@overseers.get("/members/workspace")
def view_workspace(name: str, page: ThePage, context: ContextDep) -> Response:
    workspace = one_with_spend(WorkspaceService(context), page, name)
    return page.render("members/workspace.html", workspace=workspace, own=_QUOTA, budget=BUDGET)


@admins.post("/members/workspace/create")
def create_workspace(page: ThePage, context: ContextDep) -> Response:
    WorkspaceService(context).create(page.checked(NewWorkspace, altered(page.form, _NAME, _QUOTA, BUDGET)))
    return page.go("/members?saved=1")


@admins.post("/members/workspace/change")
def change_workspace(name: str, page: ThePage, context: ContextDep) -> Response:
    if changes := altered(page.form, _QUOTA, BUDGET):
        WorkspaceService(context).update(name, page.checked(WorkspaceChange, changes))
    return page.go(link("/members/workspace", name=name, saved=1))


@admins.post("/members/workspace/reset")
def reset_workspace_budget(name: str, page: ThePage, context: ContextDep) -> Response:
    WorkspaceService(context).reset_budget(name)
    return page.go(link("/members/workspace", name=name, saved=1))


def _standing(context: ServiceContext) -> tuple[Field, ...]:
    return (
        choice("role", "Role", ("member", "auditor", "admin"), "An auditor reads everything, and changes nothing."),
        choice("workspace", "Workspace", (each["name"] for each in WorkspaceService(context).listing())),
        Field("password", "New password", "password", "At least 8 characters. They need one to sign in."),
    )


def _changed(name: str, page: ThePage, context: ServiceContext, changes: dict[str, object]) -> Response:
    if changes:
        MemberService(context).update(name, page.checked(MemberChange, changes))
    return page.go(link("/members/view", name=name, saved=1))
