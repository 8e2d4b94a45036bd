"""Spend and holds in memory. The database has the same spend, a moment later.

Where a cap stands in its window, and how that is put to a caller.
"""

import asyncio
import logging
import time
from collections import OrderedDict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from counterfoil.core import money
from counterfoil.core.budget import LONGEST_WINDOW_DAYS, RUN_PREFIX, AccountId, Cap, Spent, Window
from counterfoil.core.clock import DAY_US, iso, now_us
from counterfoil.core.errors import Rejection, StoreUnavailable

logger = logging.getLogger(__name__)


_MAX_RUNS = 2048

ReadSpend = Callable[[int, str | None], list[Spent]]  # today, and a run's account or None for all the others


class Account:
    """Amounts are kept by the day of admission, so a call that outlasts its window stays in it."""

    __slots__ = (
        "_held",
        "_settled",
        "_spent",
        "_window",
        "_window_spent",
        "elsewhere",
        "last_warning",
        "open_calls",
        "settled_at",
    )

    def __init__(self) -> None:
        self._spent: dict[int, int] = {}
        self._window = self._window_spent = 0  # the last sum that was asked for, by its first day
        self._held: dict[int, int] = {}
        self._settled: asyncio.Event | None = None
        self.elsewhere = 0  # claimed by other nodes
        self.open_calls = 0
        self.settled_at = 0.0
        self.last_warning: object = None

    def spent_since(self, first_day: int) -> int:
        if first_day != self._window:
            self._window = first_day
            self._window_spent = sum(amount for day, amount in self._spent.items() if day >= first_day)
        return self._window_spent

    def held_since(self, first_day: int) -> int:
        """May be called from any thread."""
        return sum([amount for day, amount in self._held.copy().items() if day >= first_day])

    def book(self, day: int, cost: int) -> None:
        if day not in self._spent:
            old = [earlier for earlier in self._spent if earlier <= day - LONGEST_WINDOW_DAYS]
            self._spent[0] = sum(map(self._spent.pop, old)) + self._spent.get(0, 0)
        self._spent[day] = self._spent.get(day, 0) + cost
        if day >= self._window:
            self._window_spent += cost

    def hold(self, day: int, amount: int) -> None:
        self.open_calls += 1
        if amount:
            self._held[day] = self._held.get(day, 0) + amount

    def settle(self, day: int, amount: int, cost: int) -> None:
        self.book(day, cost)
        self.open_calls -= 1
        self.settled_at = time.monotonic()
        if amount and (rest := self._held.pop(day) - amount):
            self._held[day] = rest
        self._wake()

    def catch_up(self, today: int, on_record: Iterable[Spent], elsewhere: int) -> None:
        """The database has the other nodes' spend, and lacks this one's latest. The larger sum is the nearer."""
        self.book(today, 0)  # so that old days are folded as they are there
        for spent in on_record:
            self.book(spent.day, max(spent.amount - self._spent.get(spent.day, 0), 0))
        self.elsewhere = elsewhere
        self._wake()

    def _wake(self) -> None:
        if self._settled is not None:
            self._settled.set()
            self._settled = None

    async def next_settlement(self) -> None:
        self._settled = self._settled or asyncio.Event()
        await self._settled.wait()


class Accounts:
    """Those of keys, members and workspaces are read once. Runs are countless, so theirs come and go."""

    def __init__(
        self, read_spend: ReadSpend, written_until: Callable[[], float], clock: Callable[[], int] = now_us
    ) -> None:
        self._read_spend = read_spend
        self._written_until = written_until
        self._clock = clock
        self._lasting: dict[AccountId, Account] = {}
        self._runs: OrderedDict[AccountId, Account] = OrderedDict()
        self._loading: dict[AccountId, asyncio.Task[bool]] = {}
        self._is_unreadable = False
        for spent in self._read(None):
            self._lasting.setdefault(spent.account, Account()).book(spent.day, spent.amount)

    def today(self) -> int:
        return self._clock() // DAY_US

    def find(self, account_id: AccountId) -> Account | None:
        """None for a run whose spend must be loaded first."""
        if account := self._lasting.get(account_id):
            return account
        if account_id.name.startswith(RUN_PREFIX):
            return self._runs.get(account_id)
        return self._lasting.setdefault(account_id, Account())

    async def load(self, run: AccountId) -> None:
        if run not in self._loading:
            self._loading[run] = asyncio.create_task(self._load(run))
        # The first calls of a run share one read, which must outlive any of them.
        if not await asyncio.shield(self._loading[run]):
            raise unchecked()

    async def _load(self, run: AccountId) -> bool:
        try:
            history = await asyncio.to_thread(self._read, run.name)
        except StoreUnavailable as error:
            if not self._is_unreadable:
                logger.warning("%s. Calls that start a run with a budget are refused.", error)
            self._is_unreadable = True
            return False
        finally:
            del self._loading[run]
        self._is_unreadable = False
        self._make_room()
        account = self._runs[run] = Account()
        account.catch_up(self.today(), (spent for spent in history if spent.account == run), elsewhere=0)
        return True

    def _read(self, name: str | None) -> list[Spent]:
        return self._read_spend(self.today(), name)

    def _make_room(self) -> None:
        """A run may be forgotten only when the database has all of its spend."""
        for _ in range(min(len(self._runs) - _MAX_RUNS + 1, 8)):
            run, account = self._runs.popitem(last=False)
            if account.open_calls or account.settled_at >= self._written_until():
                self._runs[run] = account


def unchecked() -> Rejection:
    message = "The spend cannot be read just now, so the budget cannot be kept. Try again shortly."
    return Rejection(503, "budget_check_unavailable", message)


class BudgetStatus(NamedTuple):
    cap: Cap
    amount: int
    account: Account
    window: Window

    def spent(self) -> int:
        return self.account.spent_since(self.window.first_day)

    def held(self) -> int:
        return self.account.held_since(self.window.first_day) + self.account.elsewhere

    @property
    def is_strict(self) -> bool:
        return self.cap.budget.mode == "strict"

    def left(self) -> int:
        return self.amount - self.account.spent_since(self.window.first_day)

    def room(self) -> int:
        return self.left() - self.held()

    @property
    def resets_at(self) -> str | None:
        return iso(self.window.next_first_day and self.window.next_first_day * DAY_US)

    @property
    def title(self) -> str:
        """Such as "daily budget of $5.00 for key `ci`"."""
        cap, amount = self.cap, money.format_usd(self.amount)
        if cap.kind in ("job", "trial"):
            return f"budget of ${amount} for {cap.kind} `{cap.name}`"
        if cap.kind != "run":
            return f"{cap.budget.period} budget of ${amount} for {cap.kind} `{cap.name}`"
        return f"budget of ${amount} for " + (f"run `{cap.name}`" if cap.name else "calls that name no run")

    def refusal(self, needed: int | None = None) -> Rejection:
        facts = f"${money.format_usd(self.spent())} is spent"
        if needed is None:
            message = f"The {self.title} is used up: {facts}."
        else:
            if held := self.held():
                facts += f", ${money.format_usd(held)} is held for calls under way"
            message = f"The {self.title} has no room for this call: {facts}, and it needs ${money.format_usd(needed)}."
        reset = f"It resets at {self.resets_at}." if self.resets_at else "It does not reset by itself."
        code = "user_budget_exceeded" if self.cap.kind == "member" else "budget_exceeded"
        return Rejection(429, code, f"{message} {reset}", headers={"x-should-retry": "false"})
