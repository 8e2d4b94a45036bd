"""Holds a call's worst case against every cap above it. No `await` stands between a check and its hold."""

import asyncio
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from counterfoil.budgets.accounts import Account, Accounts, BudgetStatus, unchecked
from counterfoil.budgets.allocation import Allocation, Allocator
from counterfoil.budgets.warnings import BudgetWarnings
from counterfoil.core.budget import Cap, Charge
from counterfoil.core.money import MAX_AMOUNT
from counterfoil.pricing.cost import UNPRICED_RESERVATION, CostBound

_YIELD_SECONDS = 1  # for other nodes to give up what they claim and do not use
_AGREE_SECONDS = 5  # for the spend in memory and on record to meet


@dataclass(slots=True)
class BudgetReservation:
    charge: Charge
    amount: int
    output_limit: int | None
    accounts: Sequence[Account]
    standings: Sequence[BudgetStatus]
    alerts: BudgetWarnings
    shares: Sequence[Allocation] = ()
    cost: int = 0

    @property
    def is_capped(self) -> bool:
        return bool(self.standings)

    def overshoot(self, cost: int) -> int:
        return max(0, cost - max(min(map(BudgetStatus.left, self.standings)), 0))

    def book_attempt(self, cost: int | None) -> None:
        for account in self.accounts:
            account.hold(self.charge.day, 0)  # so that a run's account is kept until the call is on record
        self._charge(cost or 0)
        self.amount, self.standings = 0, ()

    def settle(self) -> None:
        self._charge(0)
        for share in self.shares:
            share.close(self.cost)

    def _charge(self, cost: int) -> None:
        self.cost += cost
        for account in self.accounts:
            account.settle(self.charge.day, self.amount, cost)
        for share in self.shares:
            share.draw(cost - self.amount)
        for standing in self.standings:
            self.alerts.after_spending(standing, cost)


class Budgets:
    def __init__(
        self, accounts: Accounts, alerts: BudgetWarnings, wait_seconds: float, shares: Allocator | None = None
    ) -> None:
        """With `shares`, other nodes spend from the same caps."""
        self._shares = shares
        self._accounts = accounts
        self._alerts = alerts
        self._wait_seconds = wait_seconds

    async def reserve(
        self, current_caps: Callable[[], Sequence[Cap]], quote: Callable[[int], CostBound | None]
    ) -> BudgetReservation:
        """`quote` gives None for a call that only its provider can price."""
        deadline = time.monotonic() + self._wait_seconds
        quotes: list[CostBound | None] = []
        while True:
            caps, today = current_caps(), self._accounts.today()
            accounts = [account for cap in caps if (account := self._accounts.find(cap.account))]
            if len(accounts) < len(caps):
                await self._accounts.load(next(cap.account for cap in caps if not self._accounts.find(cap.account)))
                continue
            standings = self._standings(caps, today)
            strict = [standing for standing in standings if standing.is_strict]
            shares = [self._shares.of(standing, today) for standing in standings] if self._shares else []
            patience = deadline + _YIELD_SECONDS * any(standing.account.elsewhere for standing in strict)
            fit: tuple[int, int | None] | Account = 0, None
            if standings:
                room = min(map(BudgetStatus.room, strict), default=MAX_AMOUNT)
                quotes = quotes or [quote(room)]
                fit = self._fit(quotes[0], standings, strict, room, may_wait=time.monotonic() < patience)
            if isinstance(fit, Account):
                for share in shares:
                    share.is_waiting |= share.standing.account is fit
                with suppress(TimeoutError):  # the next round decides without waiting
                    async with asyncio.timeout(patience - time.monotonic()):
                        await fit.next_settlement()
            elif not shares or await self._is_covered(shares, fit[0], patience + _AGREE_SECONDS):
                drawn = [share for share in shares if share.standing.is_strict]
                for share in drawn:
                    share.draw(fit[0])
                for account in accounts:
                    account.hold(today, fit[0])
                charge = Charge(today, tuple(cap.account for cap in caps))
                return BudgetReservation(charge, *fit, accounts, standings, self._alerts, drawn)

    async def _is_covered(self, shares: Sequence[Allocation], amount: int, deadline: float) -> bool:
        """True comes without a pause. False comes once more has been asked for, and all must be checked again."""
        assert self._shares is not None
        drawn = [share for share in shares if share.standing.is_strict] if amount else []
        if all(share.slack >= amount for share in drawn):
            if self._shares.is_cut_off or all(share.is_known for share in shares):
                return True
        elif self._shares.is_cut_off or time.monotonic() > deadline:
            raise unchecked()
        for share in drawn:
            share.wants.append(amount)
        await self._shares.next_round()
        return False

    async def check_left(self, caps: Sequence[Cap]) -> None:
        """For work that costs nothing, and so holds nothing, but stops when a budget is used up."""
        await self.load(caps)
        for standing in self._standings(caps, self._accounts.today()):
            if standing.left() <= 0:
                raise standing.refusal()

    async def load(self, caps: Sequence[Cap]) -> None:
        for cap in caps:
            if cap.budget.amount is not None and not self._accounts.find(cap.account):
                await self._accounts.load(cap.account)
        if self._shares:
            today = self._accounts.today()
            await self._is_covered([self._shares.of(each, today) for each in self._standings(caps, today)], 0, 0)

    def remaining(self, caps: Sequence[Cap]) -> int | None:
        standings = self._standings(caps, self._accounts.today())
        return max(min(map(BudgetStatus.left, standings)), 0) if standings else None

    def held(self, cap: Cap) -> int:
        account = self._accounts.find(cap.account)
        return account.held_since(cap.budget.window(self._accounts.today()).first_day) if account else 0

    def _standings(self, caps: Sequence[Cap], today: int) -> list[BudgetStatus]:
        return [
            BudgetStatus(cap, cap.budget.amount, account, cap.budget.window(today))
            for cap in caps
            if cap.budget.amount is not None and (account := self._accounts.find(cap.account))
        ]

    def _fit(
        self,
        quote: CostBound | None,
        standings: Sequence[BudgetStatus],
        strict: Sequence[BudgetStatus],
        room: int,
        *,
        may_wait: bool,
    ) -> tuple[int, int | None] | Account:
        """The amount to hold and the lowered output limit, or else the account to wait for."""
        amount = quote.amount if quote else min([UNPRICED_RESERVATION, *map(BudgetStatus.left, strict)])
        if quote and amount == 0:
            return 0, None
        if min(map(BudgetStatus.left, standings)) <= 0:
            raise min(standings, key=BudgetStatus.left).refusal()
        if not strict:
            return 0, None
        if amount <= room:
            return amount, None

        poorest, fullest = min(strict, key=BudgetStatus.left), min(strict, key=BudgetStatus.room)
        left, quote = poorest.left(), quote or CostBound(amount)
        if quote.least_amount > left:
            self._alerts.after_refusing(poorest)
            raise poorest.refusal(quote.least_amount)
        if may_wait and room < left:
            return fullest.account
        if quote.least_amount > room:
            raise fullest.refusal(quote.least_amount)
        limit = quote.limit_within(room)
        return quote.amount_for(limit), limit
