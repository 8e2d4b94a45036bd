"""Code that the pages for keys, members and workspaces share: the list, the budget fields and the spend."""

from typing import Annotated, Any, NamedTuple

import pydantic

from counterfoil.admin.owners import BudgetOwnerService
from counterfoil.console.editing import Field, choice
from counterfoil.console.page import Page
from counterfoil.wire.jsontext import JsonObject

_PAGE_SIZE = 50

BUDGET = (
    Field("budget_usd", "Budget in dollars", "decimal", blank="No limit"),
    choice("budget_period", "Period", ("daily", "weekly", "monthly"), blank="lifetime"),
    choice("budget_mode", "Mode", ("strict", "soft"), "Strict reserves each call's maximum cost. Soft may overshoot."),
    Field("budget_reset_day", "Reset day", "whole", "For a monthly budget.", blank="1"),
)


class OwnerListQuery(pydantic.BaseModel):
    """The name filter and paging of a list of keys, members or workspaces."""

    find: str = ""
    start: Annotated[int, pydantic.Field(ge=0)] = 0
    workspaces_start: Annotated[int, pydantic.Field(ge=0)] = 0


class ResultPage(NamedTuple):
    """One page of keys, members or workspaces, each with its spend."""

    rows: list[JsonObject]
    start: int
    total: int
    size: int = _PAGE_SIZE


def list_with_spend(service: BudgetOwnerService[Any], page: Page, find: str, start: int) -> ResultPage:
    """Return the page that begins at `start`, or the last page if the list has since become shorter."""
    result = [each for each in _with_spend(service, page) if find.strip().casefold() in each["name"].casefold()]
    start = min(start, max(len(result) - 1, 0) // _PAGE_SIZE * _PAGE_SIZE)
    return ResultPage(result[start : start + _PAGE_SIZE], start, len(result))


def get_with_spend(service: BudgetOwnerService[Any], page: Page, name: str) -> JsonObject:
    """Return one key, member or workspace with its spend. Raise `HttpError` (404) if there is none."""
    return next((each for each in _with_spend(service, page) if each["name"] == name), None) or service.one(name)


def _with_spend(service: BudgetOwnerService[Any], page: Page) -> list[JsonObject]:
    owners = {owner["name"]: owner for owner in service.listing()}
    spends = service.spend(page.backend.budgets.reserved)
    return [owners[spend["name"]] | spend for spend in spends if spend["name"] in owners]
