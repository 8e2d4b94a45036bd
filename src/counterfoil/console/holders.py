"""What the pages of keys, members and workspaces have alike: a budget, and the spend against it."""

from typing import Any

from counterfoil.console.editing import Field, choice
from counterfoil.console.page import Page
from counterfoil.services.holders import HolderService
from counterfoil.wire.jsontext import JsonObject

BUDGET = (
    Field("budget_usd", "Budget in dollars", "decimal", blank="No limit"),
    choice("budget_period", "Period", ("daily", "weekly", "monthly"), blank="lifetime"),
    choice("budget_mode", "Mode", ("strict", "soft"), "Strict holds each call's worst case. Soft may overshoot."),
    Field("budget_reset_day", "Day of the reset", "whole", "For a monthly budget.", blank="1"),
)


def with_spend(service: HolderService[Any], page: Page) -> list[JsonObject]:
    holders = {holder["name"]: holder for holder in service.listing()}
    spends = service.spend(page.backend.budgets.held)
    return [holders[spend["name"]] | spend for spend in spends if spend["name"] in holders]


def one_with_spend(service: HolderService[Any], page: Page, name: str) -> JsonObject:
    return next((each for each in with_spend(service, page) if each["name"] == name), None) or service.one(name)
