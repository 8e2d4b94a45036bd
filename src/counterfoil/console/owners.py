"""What the pages of keys, members and workspaces have alike: a list, a budget, and the spend against it."""

from typing import Annotated, Any, NamedTuple

import pydantic

from counterfoil.admin.owners import BudgetOwnerService
from counterfoil.console.editing import Field, choice
from counterfoil.console.page import Page
from counterfoil.wire.jsontext import JsonObject

_PAGE = 50

BUDGET = (
    Field("budget_usd", "Budget in dollars", "decimal", blank="No limit"),
    choice("budget_period", "Period", ("daily", "weekly", "monthly"), blank="lifetime"),
    choice("budget_mode", "Mode", ("strict", "soft"), "Strict holds each call's worst case. Soft may overshoot."),
    Field("budget_reset_day", "Day of the reset", "whole", "For a monthly budget.", blank="1"),
)


class OwnerListQuery(pydantic.BaseModel):
    find: str = ""
    start: Annotated[int, pydantic.Field(ge=0)] = 0
    workspaces_start: Annotated[int, pydantic.Field(ge=0)] = 0


class ResultPage(NamedTuple):
    rows: list[JsonObject]
    start: int
    total: int
    size: int = _PAGE


def sheet_of(service: BudgetOwnerService[Any], page: Page, find: str, start: int) -> ResultPage:
    """Past the end it is the last one, since the list may have shrunk."""
    found = [each for each in _with_spend(service, page) if find.strip().casefold() in each["name"].casefold()]
    start = min(start, max(len(found) - 1, 0) // _PAGE * _PAGE)
    return ResultPage(found[start : start + _PAGE], start, len(found))


def one_with_spend(service: BudgetOwnerService[Any], page: Page, name: str) -> JsonObject:
    return next((each for each in _with_spend(service, page) if each["name"] == name), None) or service.one(name)


def _with_spend(service: BudgetOwnerService[Any], page: Page) -> list[JsonObject]:
    holders = {holder["name"]: holder for holder in service.listing()}
    spends = service.spend(page.backend.budgets.held)
    return [holders[spend["name"]] | spend for spend in spends if spend["name"] in holders]
