"""`counterfoil workspaces`."""

from operator import itemgetter
from typing import TYPE_CHECKING, Annotated

import typer

from counterfoil.cli.options import AsJson, DatabaseUrl, DataDir, checked
from counterfoil.cli.owners import Budget, BudgetOwnerCommands, Mode, Period, ResetDay, fields_given, limit_option
from counterfoil.cli.sources import operator_context

if TYPE_CHECKING:
    from counterfoil.admin.members import WorkspaceService


def _service(data_dir: DataDir, database_url: DatabaseUrl) -> "WorkspaceService":
    from counterfoil.admin.members import WorkspaceService

    return WorkspaceService(operator_context(data_dir, database_url))


_WORKSPACES = BudgetOwnerCommands(_service, {"MEMBERS": itemgetter("members")})


def commands() -> typer.Typer:
    workspaces = _WORKSPACES.group("Add workspaces, and set their budgets.")
    workspaces.command("create", help="Add a workspace.")(create_or_update)
    workspaces.command("update", help="Change a workspace's limits.")(create_or_update)
    return workspaces


def create_or_update(
    context: typer.Context,
    name: str,
    budget_usd: Budget = None,
    budget_period: Period = None,
    budget_reset_day: ResetDay = None,
    budget_mode: Mode = None,
    run_quota: Annotated[str | None, limit_option("--run-quota", "N", "Concurrent jobs, or `none`.")] = None,
    as_json: AsJson = False,
    data_dir: DataDir = None,
    database_url: DatabaseUrl = None,
) -> None:
    from counterfoil.admin.schemas import NewWorkspace, WorkspaceChange

    service, fields = _service(data_dir, database_url), fields_given(context)
    if context.info_name == "create":
        return _WORKSPACES.show(service.create(checked(context, NewWorkspace, name=name, **fields)), as_json)
    return _WORKSPACES.show(service.update(name, checked(context, WorkspaceChange, **fields)), as_json)
