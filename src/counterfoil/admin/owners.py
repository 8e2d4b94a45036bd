"""What the services for keys, members and workspaces have in common."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Generic

from counterfoil.access import scope
from counterfoil.access.cache import build_cap
from counterfoil.access.context import ServiceContext
from counterfoil.core import money
from counterfoil.core.budget import Cap, Spent
from counterfoil.core.clock import DAY_US, iso, now_us
from counterfoil.core.errors import HttpError
from counterfoil.store.access.directory import AccessSnapshot, AnyOwner, BudgetOwner, change, read_access_snapshot
from counterfoil.store.usage.totals import read_spend
from counterfoil.wire.jsontext import JsonObject


class BudgetOwnerService(ABC, Generic[AnyOwner]):
    kind: str

    def __init__(self, context: ServiceContext) -> None:
        self._context = context

    def listing(self) -> list[JsonObject]:
        directory = self._context.read()
        return [self._view(holder, directory) for holder in self._visible(directory)]

    def one(self, name: str) -> JsonObject:
        directory = self._context.read()
        return self._view(self.find(directory, name), directory)

    def reset_budget(self, name: str) -> JsonObject:
        with self._context.change(self.kind, "reset_budget", name) as (connection, directory):
            return self._view(change(connection, self.find(directory, name), budget_reset_us=now_us()), directory)

    def spend(self, held: Callable[[Cap], int] | None = None) -> list[JsonObject]:
        """Only the server knows what is `held`."""
        today = now_us() // DAY_US
        history: defaultdict[str, list[Spent]] = defaultdict(list)
        with self._context.database.read() as connection:
            directory = read_access_snapshot(connection)
            for spent in read_spend(connection, today):
                history[spent.account.name].append(spent)
        return [
            _spend_view(holder, history[holder.account.name], today)
            | {"held_usd": money.to_usd(held(build_cap(holder))) if held else None}
            for holder in self._visible(directory)
        ]

    def find(self, directory: AccessSnapshot, name: str) -> AnyOwner:
        """What the caller may not see does not exist."""
        for holder in self._visible(directory):
            if holder.name == name:
                return holder
        raise HttpError(404, f"{self.kind}_not_found", f"There is no {self.kind} of that name.")

    def _check_unused(self, directory: AccessSnapshot, name: str) -> None:
        if any(holder.name == name for holder in self._all(directory)):
            raise HttpError(409, "name_taken", f"A {self.kind} named `{name}` exists already.", param="name")

    def _visible(self, directory: AccessSnapshot) -> list[AnyOwner]:
        return [holder for holder in self._all(directory) if scope.sees(self._context.caller, holder)]

    def _view(self, holder: AnyOwner, directory: AccessSnapshot) -> JsonObject:
        details = self._details(holder, directory)
        return {"name": holder.name, **details, **_budget_view(holder), "created_at": iso(holder.created_us)}

    @abstractmethod
    def _all(self, directory: AccessSnapshot) -> Iterable[AnyOwner]: ...

    @abstractmethod
    def _details(self, holder: AnyOwner, directory: AccessSnapshot) -> JsonObject: ...


def _budget_view(holder: BudgetOwner) -> JsonObject:
    return {
        "budget_usd": money.to_usd(holder.budget),
        "budget_period": None if holder.budget_period == "lifetime" else holder.budget_period,
        "budget_reset_day": holder.budget_reset_day,
        "budget_mode": holder.budget_mode,
    }


def _spend_view(holder: BudgetOwner, history: list[Spent], today: int) -> JsonObject:
    first_day, next_first_day = holder.cap.window(today)
    in_period = sum(spent.amount for spent in history if spent.account == holder.account and spent.day >= first_day)
    return {
        "name": holder.name,
        "total_spend_usd": money.to_usd(sum(spent.amount for spent in history)),
        "total_requests": sum(spent.calls for spent in history),
        "unpriced_requests": sum(spent.unpriced_calls for spent in history),
        "period_spend_usd": money.to_usd(in_period),
        "period_start": iso(max(first_day * DAY_US, holder.budget_reset_us) or None),
        "resets_at": iso(next_first_day and next_first_day * DAY_US),
        **_budget_view(holder),
        "remaining_usd": None if holder.budget is None else money.to_usd(max(holder.budget - in_period, 0)),
    }
