"""Keeps this node's shares of the caps in step with the database, so that most calls need no query."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress

from counterfoil.access.alerts import Alerts
from counterfoil.access.share import Answer, Request, Share, divide
from counterfoil.access.standing import Standing
from counterfoil.budget import AccountId, Spent
from counterfoil.clock import now_us
from counterfoil.errors import StoreUnavailable, stack_trace
from counterfoil.store.database import Database
from counterfoil.store.rows import in_lots
from counterfoil.store.shares import Claim, lock_shares, read_shares, state_shares
from counterfoil.store.spend import read_spend

logger = logging.getLogger(__name__)

_ROUND_SECONDS = 0.25
_LEAST_PAUSE_SECONDS = 0.02
_IDLE_SECONDS = 10
_ANSWER_SECONDS = 5
_SILENT_US = 3_000_000  # after which a node's calls are not taken to be waiting


class Shares:
    def __init__(
        self,
        database: Database,
        node: str,
        alerts: Alerts,
        written_until: Callable[[], float],
        today: Callable[[], int],
    ) -> None:
        self._database = database
        self._node = node
        self._alerts = alerts
        self._written_until = written_until
        self._today = today
        self._shares: dict[tuple[AccountId, int], Share] = {}
        self._is_due = asyncio.Event()
        self._next_round = asyncio.Event()
        self.is_cut_off = False

    def of(self, standing: Standing, day: int) -> Share:
        place = standing.cap.account, day
        if (share := self._shares.get(place)) is None:
            share = self._shares[place] = Share(standing, day)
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
            share.take_up(request, answer)
            if share.day == today:
                standing.account.catch_up(today, answer.spent, answer.elsewhere if used else 0)
                self._alerts.after_spending(standing, (standing.spent() - before) * was_known)
            if not (used or request.claim.amount or share.used_at > began):
                del self._shares[request.claim.account, share.day]

    def _ask(self, requests: Sequence[Request], today: int) -> list[Answer]:
        own: defaultdict[AccountId, list[Claim]] = defaultdict(list)
        others: defaultdict[AccountId, list[Claim]] = defaultdict(list)
        spent: defaultdict[AccountId, list[Spent]] = defaultdict(list)
        for request in requests:
            own[request.claim.account].append(request.claim)
        with self._database.write() as connection:
            lock_shares(connection)
            # Claims first: a claim goes only after its spend has come, so none of it can slip between the two reads.
            for node, _, stated_us, claim in read_shares(connection):
                if node != self._node:
                    is_waiting = claim.is_waiting and stated_us > now_us() - _SILENT_US
                    others[claim.account].append(claim._replace(is_waiting=is_waiting))
            for names in in_lots({account.name for account in own}):
                for each in read_spend(connection, today, *names):
                    spent[each.account].append(each)
            places = [(request, request.claim.account) for request in requests]
            answers = [divide(request, own[account], others[account], spent[account]) for request, account in places]
            state_shares(connection, self._node, (answer.claim for answer in answers))
        return answers

    def _cut_off(self, reason: str) -> None:
        if not self.is_cut_off:
            logger.warning("%s. Calls under a strict cap are refused once this node's share is used.", reason)
        self.is_cut_off = True
