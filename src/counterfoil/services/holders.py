"""What the services for keys, members and workspaces have in common."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Generic

from counterfoil import money
from counterfoil.access.grants import cap_of
from counterfoil.budget import Cap, Spent
from counterfoil.clock import DAY_US, iso, now_us
from counterfoil.errors import HttpError
from counterfoil.services import scope
from counterfoil.services.desk import Desk
from counterfoil.store.directory import AnyHolder, Directory, Holder, change, read_directory
from counterfoil.store.spend import read_spend
from counterfoil.wire.jsontext import JsonObject


class HolderService(ABC, Generic[AnyHolder]):
    kind: str

    def __init__(self, desk: Desk) -> None:
        self._desk = desk

    def listing(self) -> list[JsonObject]:
        directory = self._desk.read()
        return [self._view(holder, directory) for holder in self._visible(directory)]

    def one(self, name: str) -> JsonObject:
        directory = self._desk.read()
        return self._view(self.find(directory, name), directory)

    def reset_budget(self, name: str) -> JsonObject:
        with self._desk.change(self.kind, "reset_budget", name) as (connection, directory):
            return self._view(change(connection, self.find(directory, name), budget_reset_us=now_us()), directory)

    def spend(self, held: Callable[[Cap], int] | None = None) -> list[JsonObject]:
        """Only the server knows what is `held`."""
        today = now_us() // DAY_US
        history: defaultdict[str, list[Spent]] = defaultdict(list)
        with self._desk.database.read() as connection:
            directory = read_directory(connection)
            for spent in read_spend(connection, today):
                history[spent.account.name].append(spent)
        return [
            _spend_view(holder, history[holder.account.name], today)
            | {"held_usd": money.to_usd(held(cap_of(holder))) if held else None}
            for holder in self._visible(directory)
        ]

    def find(self, directory: Directory, name: str) -> AnyHolder:
        """What the caller may not see does not exist."""
        for holder in self._visible(directory):
            if holder.name == name:
                return holder
        raise HttpError(404, f"{self.kind}_not_found", f"There is no {self.kind} of that name.")

    def _check_unused(self, directory: Directory, name: str) -> None:
        if any(holder.name == name for holder in self._all(directory)):
            raise HttpError(409, "name_taken", f"A {self.kind} named `{name}` exists already.", param="name")

    def _visible(self, directory: Directory) -> list[AnyHolder]:
        return [holder for holder in self._all(directory) if scope.sees(self._desk.caller, holder)]

    def _view(self, holder: AnyHolder, directory: Directory) -> JsonObject:
        details = self._details(holder, directory)
        return {"name": holder.name, **details, **_budget_view(holder), "created_at": iso(holder.created_us)}

    @abstractmethod
    def _all(self, directory: Directory) -> Iterable[AnyHolder]: ...

    @abstractmethod
    def _details(self, holder: AnyHolder, directory: Directory) -> JsonObject: ...


def _budget_view(holder: Holder) -> JsonObject:
    return {
        "budget_usd": money.to_usd(holder.budget),
        "budget_period": None if holder.budget_period == "lifetime" else holder.budget_period,
        "budget_reset_day": holder.budget_reset_day,
        "budget_mode": holder.budget_mode,
    }


def _spend_view(holder: Holder, history: list[Spent], today: int) -> JsonObject:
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
