"""One node's part of one cap, and how the cap is divided.

A node may spend only what it has claimed, and gives up a claim only when the spend is on record. Claims are made under
one lock, and with the recorded spend they never pass the cap. So the cap holds, whichever nodes stall or die.

Keeps this node's shares of the caps in step with the database, so that most calls need no query.
"""

import asyncio
import logging
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from counterfoil.budgets.accounts import BudgetStatus
from counterfoil.budgets.warnings import BudgetWarnings
from counterfoil.core.budget import AccountId, Spent
from counterfoil.core.clock import now_us
from counterfoil.core.errors import StoreUnavailable, stack_trace
from counterfoil.store.access.nodes import AllocationRow, lock_allocations, read_allocations, write_allocations
from counterfoil.store.database import Database
from counterfoil.store.rows import in_batches
from counterfoil.store.usage.totals import read_spend

logger = logging.getLogger(__name__)

_HOLDS_AHEAD = 16
_PARTS_OF_THE_REST = 8


class AllocationRequest(NamedTuple):
    claim: AllocationRow  # as it stands, with the slack
    standing: BudgetStatus
    slack: int
    wish: int
    wants: Sequence[int]  # of the calls that wait


class AllocationResult(NamedTuple):
    claim: AllocationRow
    slack: int
    elsewhere: int
    spent: Sequence[Spent]


class Allocation:
    def __init__(self, standing: BudgetStatus, day: int) -> None:
        self.standing = standing
        self.day = day
        self.slack = 0  # claimed, and free for the next calls
        self.used_at = 0.0
        self.is_known = False  # whether the other nodes' spend has been read
        self.is_waiting = False
        self.wants: list[int] = []
        self._out = 0  # with calls under way
        self._largest = 0
        self._unwritten: deque[tuple[float, int]] = deque()

    def follow(self, standing: BudgetStatus) -> None:
        if standing.cap.budget != self.standing.cap.budget:
            self.slack = 0
        self.standing, self.used_at = standing, time.monotonic()

    def draw(self, amount: int) -> None:
        """A negative amount is what a call held and did not spend."""
        self.slack -= amount
        self._out += amount
        self._largest = max(self._largest, amount)

    def close(self, cost: int) -> None:
        """The call's record is in the journal."""
        self._out -= cost
        if cost:
            self._unwritten.append((time.monotonic(), cost))

    def request(self, written_until: float, *, is_in_use: bool) -> AllocationRequest:
        while self._unwritten and self._unwritten[0][0] < written_until:
            self._unwritten.popleft()
        needed = self._out + sum(cost for _, cost in self._unwritten)
        self.slack = max(self.slack, 0) if is_in_use else 0
        wish = 2 * needed + _HOLDS_AHEAD * max([self._largest, *self.wants]) if is_in_use else 0
        claim = AllocationRow(self.standing.cap.account, self.day, needed + self.slack, self.is_waiting)
        request = AllocationRequest(claim, self.standing, self.slack, wish, self.wants if is_in_use else [])
        self.is_waiting, self.wants = False, []
        return request

    def apply(self, request: AllocationRequest, answer: AllocationResult) -> None:
        """Calls have come and gone since the request."""
        self.is_known = True
        if answer.slack < request.slack:
            self.slack = min(self.slack, answer.slack)
        elif request.standing.cap.budget == self.standing.cap.budget:
            self.slack += answer.slack - request.slack


def divide(
    request: AllocationRequest, own: Sequence[AllocationRow], others: Sequence[AllocationRow], spent: Sequence[Spent]
) -> AllocationResult:
    """Each list is of the request's account. Slack shrinks as the cap nears, and goes to a node whose calls wait."""
    first_day = request.standing.window.first_day
    elsewhere = sum(claim.amount for claim in others if claim.day >= first_day)
    here = sum(claim.amount for claim in own if claim.day >= first_day) - request.slack
    free = request.standing.amount - sum(each.amount for each in spent if each.day >= first_day) - elsewhere - here
    slack = 0 if any(claim.is_waiting for claim in others) else min(request.wish, max(free, 0) // _PARTS_OF_THE_REST)
    if request.wants and min(request.wants) <= free:
        slack = min(slack + sum(request.wants), free)
    # Slack that is to go may be drawn on until the answer is in, so it stays claimed for this round.
    amount = request.claim.amount + max(slack - request.slack, 0)
    claim = request.claim._replace(amount=amount, is_waiting=request.claim.is_waiting or slack < sum(request.wants))
    return AllocationResult(claim, slack, elsewhere, spent)


_ROUND_SECONDS = 0.25
_LEAST_PAUSE_SECONDS = 0.02
_IDLE_SECONDS = 10
_ANSWER_SECONDS = 5
_SILENT_US = 3_000_000  # after which a node's calls are not taken to be waiting


class Allocator:
    def __init__(
        self,
        database: Database,
        node: str,
        alerts: BudgetWarnings,
        written_until: Callable[[], float],
        today: Callable[[], int],
    ) -> None:
        self._database = database
        self._node = node
        self._alerts = alerts
        self._written_until = written_until
        self._today = today
        self._shares: dict[tuple[AccountId, int], Allocation] = {}
        self._is_due = asyncio.Event()
        self._next_round = asyncio.Event()
        self.is_cut_off = False

    def of(self, standing: BudgetStatus, day: int) -> Allocation:
        place = standing.cap.account, day
        if (share := self._shares.get(place)) is None:
            share = self._shares[place] = Allocation(standing, day)
            self._is_due.set()
        share.follow(standing)
        return share

    async def next_round(self) -> None:
        """Returns when what the shares want now has been answered, or the database is found to be out of reach."""
        self._is_due.set()
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                await self._next_round.wait()
        except TimeoutError:
            self._cut_off("The database does not answer")

    async def keep_in_step(self) -> None:
        while True:
            await asyncio.sleep(_LEAST_PAUSE_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_ROUND_SECONDS if self._shares or self.is_cut_off else None):
                    await self._is_due.wait()
            self._is_due.clear()
            this_round, self._next_round = self._next_round, asyncio.Event()
            try:
                await self.round()
                self.is_cut_off = False
            except StoreUnavailable as error:
                self._cut_off(str(error))
            except Exception as bug:  # noqa: BLE001 - if this task ended, no capped call would be admitted any more
                self._cut_off(f"Sharing the caps failed:\n{stack_trace(bug)}")
            this_round.set()

    async def round(self) -> None:
        today, written_until, began = self._today(), self._written_until(), time.monotonic()
        shares = list(self._shares.values())
        in_use = [share.day == today and share.used_at > began - _IDLE_SECONDS for share in shares]
        requests = [share.request(written_until, is_in_use=used) for share, used in zip(shares, in_use, strict=True)]
        answers = await asyncio.to_thread(self._ask, requests, today)
        for share, used, request, answer in zip(shares, in_use, requests, answers, strict=True):
            standing, was_known, before = share.standing, share.is_known, share.standing.spent()
            share.apply(request, answer)
            if share.day == today:
                standing.account.catch_up(today, answer.spent, answer.elsewhere if used else 0)
                self._alerts.after_spending(standing, (standing.spent() - before) * was_known)
            if not (used or request.claim.amount or share.used_at > began):
                del self._shares[request.claim.account, share.day]

    def _ask(self, requests: Sequence[AllocationRequest], today: int) -> list[AllocationResult]:
        own: defaultdict[AccountId, list[AllocationRow]] = defaultdict(list)
        others: defaultdict[AccountId, list[AllocationRow]] = defaultdict(list)
        spent: defaultdict[AccountId, list[Spent]] = defaultdict(list)
        for request in requests:
            own[request.claim.account].append(request.claim)
        with self._database.write() as connection:
            lock_allocations(connection)
            # Claims first: a claim goes only after its spend has come, so none of it can slip between the two reads.
            for node, _, stated_us, claim in read_allocations(connection):
                if node != self._node:
                    is_waiting = claim.is_waiting and stated_us > now_us() - _SILENT_US
                    others[claim.account].append(claim._replace(is_waiting=is_waiting))
            for names in in_batches({account.name for account in own}):
                for each in read_spend(connection, today, *names):
                    spent[each.account].append(each)
            places = [(request, request.claim.account) for request in requests]
            answers = [divide(request, own[account], others[account], spent[account]) for request, account in places]
            write_allocations(connection, self._node, (answer.claim for answer in answers))
        return answers

    def _cut_off(self, reason: str) -> None:
        if not self.is_cut_off:
            logger.warning("%s. Calls under a strict cap are refused once this node's share is used.", reason)
        self.is_cut_off = True
