"""Reserves a call's maximum cost under every cap that applies. No `await` separates a check from its reservation."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from counterfoil.budgets.accounts import Account, Accounts, BudgetStatus, BudgetWarnings, budget_check_unavailable
from counterfoil.budgets.allocation import Allocation, Allocator
from counterfoil.budgets.shares import Funds, choose_share, fits_unchanged
from counterfoil.core.budget import Cap, Charge
from counterfoil.core.money import MAX_AMOUNT
from counterfoil.pricing.cost import UNPRICED_RESERVATION, CostBound

_RELEASE_SECONDS = 1  # for other nodes to release the unused part of their allocations
_CONVERGE_SECONDS = 5  # for the spend in memory and in the database to agree


@dataclass(slots=True)
class BudgetReservation:
    """Money set aside for one attempt under all of its caps. It implements `gateway.ports.Reservation`."""

    charge: Charge
    amount: int
    output_limit: int | None
    accounts: Sequence[Account]
    statuses: Sequence[BudgetStatus]
    warnings: BudgetWarnings
    allocations: Sequence[Allocation] = ()
    cost: int = 0

    @property
    def is_capped(self) -> bool:
        return bool(self.statuses)

    def overshoot(self, cost: int) -> int:
        return max(0, cost - max(min(map(BudgetStatus.left, self.statuses)), 0))

    def book_attempt(self, cost: int | None) -> None:
        self.cost = cost = cost or 0
        for account in self.accounts:
            account.release(self.charge.day, self.amount, cost)
        for allocation in self.allocations:
            allocation.draw(cost - self.amount)
        for status in self.statuses:
            self.warnings.after_spending(status, cost)

    def mark_recorded(self) -> None:
        # Until now the call counted as open, so that a run's account was kept until its spend was on record.
        now = time.monotonic()
        for account in self.accounts:
            account.open_calls, account.settled_at = account.open_calls - 1, now
        for allocation in self.allocations:
            allocation.close(self.cost)


@dataclass(eq=False)
class Budgets:
    """Admits calls that fit their caps. It needs an `allocator` if other nodes spend from the same caps."""

    _accounts: Accounts
    _warnings: BudgetWarnings
    _wait_seconds: float
    _allocator: Allocator | None = None

    async def reserve(
        self, current_caps: Callable[[], Sequence[Cap]], max_cost: Callable[[int], CostBound | None]
    ) -> BudgetReservation:
        """Reserve a call's maximum cost, waiting for room if need be. Raise `Rejection` if it does not fit.

        `max_cost` takes the amount that is free, and returns None if only the provider can price the call.
        """
        deadline = time.monotonic() + self._wait_seconds
        bounds: list[CostBound | None] = []
        while True:
            caps, today = current_caps(), self._accounts.today()
            accounts = [account for cap in caps if (account := self._accounts.find(cap.account))]
            if len(accounts) < len(caps):
                await self._accounts.load(next(cap.account for cap in caps if not self._accounts.find(cap.account)))
                continue
            statuses = self._statuses(caps, today)
            strict = [status for status in statuses if status.is_strict]
            allocations = [self._allocator.get(status, today) for status in statuses] if self._allocator else []
            wait_until = deadline + _RELEASE_SECONDS * any(status.account.on_other_nodes for status in strict)
            fit: tuple[int, int | None] | Account = 0, None
            if statuses:
                room = min(map(BudgetStatus.room, strict), default=MAX_AMOUNT)
                # The calls that ended during a wait may have given a closer bound, which could avoid a refusal.
                if not bounds or (bounds[0] and any(bounds[0].least_amount > status.left() for status in strict)):
                    bounds = [max_cost(room)]
                fit = self._fit(bounds[0], statuses, strict, room, may_wait=time.monotonic() < wait_until)
            if isinstance(fit, Account):
                for allocation in allocations:
                    allocation.is_waiting |= allocation.status.account is fit
                with suppress(TimeoutError):  # the next pass decides without waiting
                    async with asyncio.timeout(wait_until - time.monotonic()):
                        await fit.next_release()
            elif not allocations or await self._is_covered(allocations, fit[0], wait_until + _CONVERGE_SECONDS):
                drawn = [allocation for allocation in allocations if allocation.status.is_strict]
                for allocation in drawn:
                    allocation.draw(fit[0])
                for account in accounts:
                    account.reserve(today, fit[0])
                charge = Charge(today, tuple(cap.account for cap in caps))
                return BudgetReservation(charge, *fit, accounts, statuses, self._warnings, drawn)

    async def _is_covered(self, allocations: Sequence[Allocation], amount: int, deadline: float) -> bool:
        """Return True at once if the allocations cover `amount`. Otherwise ask for more, wait, and return False."""
        assert self._allocator is not None
        drawn = [allocation for allocation in allocations if allocation.status.is_strict] if amount else []
        if all(allocation.spare >= amount for allocation in drawn):
            if self._allocator.is_disconnected or all(allocation.is_synced for allocation in allocations):
                return True
        elif self._allocator.is_disconnected or time.monotonic() > deadline:
            raise budget_check_unavailable()
        for allocation in drawn:
            allocation.pending.append(amount)
        await self._allocator.next_sync()
        return False

    async def check_left(self, caps: Sequence[Cap]) -> None:
        """Raise `Rejection` if a budget is used up. This is for work that costs nothing and so reserves nothing."""
        await self.load(caps)
        for status in self._statuses(caps, self._accounts.today()):
            if status.left() <= 0:
                raise status.refusal()

    async def load(self, caps: Sequence[Cap]) -> None:
        for cap in caps:
            if cap.budget.amount is not None and not self._accounts.find(cap.account):
                await self._accounts.load(cap.account)
        if self._allocator:
            today = self._accounts.today()
            await self._is_covered([self._allocator.get(each, today) for each in self._statuses(caps, today)], 0, 0)

    def remaining(self, caps: Sequence[Cap]) -> int | None:
        statuses = self._statuses(caps, self._accounts.today())
        return max(min(map(BudgetStatus.left, statuses)), 0) if statuses else None

    def reserved(self, cap: Cap) -> int:
        account = self._accounts.find(cap.account)
        return account.reserved_since(cap.budget.window(self._accounts.today()).first_day) if account else 0

    def _statuses(self, caps: Sequence[Cap], today: int) -> list[BudgetStatus]:
        return [
            BudgetStatus(cap, cap.budget.amount, account, cap.budget.window(today))
            for cap in caps
            if cap.budget.amount is not None and (account := self._accounts.find(cap.account))
        ]

    def _fit(
        self,
        bound: CostBound | None,
        statuses: Sequence[BudgetStatus],
        strict: Sequence[BudgetStatus],
        room: int,
        *,
        may_wait: bool,
    ) -> tuple[int, int | None] | Account:
        """Return the amount to reserve and any lowered output limit, or else the account to wait for."""
        amount = bound.amount if bound else min([UNPRICED_RESERVATION, *map(BudgetStatus.left, strict)])
        if bound and amount == 0:
            return 0, None
        if min(map(BudgetStatus.left, statuses)) <= 0:
            raise min(statuses, key=BudgetStatus.left).refusal()
        if not strict:
            return 0, None
        if fits_unchanged(bound := bound or CostBound(amount), room):
            return amount, None

        least_left, least_room = min(strict, key=BudgetStatus.left), min(strict, key=BudgetStatus.room)
        if bound.least_amount > (left := least_left.left()):
            self._warnings.after_refusing(least_left)
            raise least_left.refusal(bound.least_amount, bound.reason)
        funds = Funds(min(status.amount for status in strict), left, room, least_room.account.waiting_calls)
        if (share := choose_share(bound, funds, may_wait=may_wait)) is None:
            if may_wait:
                return least_room.account
            raise least_room.postponement()
        if (bound := bound.narrowed(share)).amount <= share:
            return bound.amount, None
        limit = bound.limit_within(share)
        return bound.amount_for(limit), limit
