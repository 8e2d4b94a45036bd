"""One node's part of one cap, and how the cap is divided.

A node may spend only what it has claimed, and gives up a claim only when the spend is on record. Claims are made under
one lock, and with the recorded spend they never pass the cap. So the cap holds, whichever nodes stall or die.
"""

import time
from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

from counterfoil.access.standing import Standing
from counterfoil.budget import Spent
from counterfoil.store.shares import Claim

_HOLDS_AHEAD = 16
_PARTS_OF_THE_REST = 8


class Request(NamedTuple):
    claim: Claim  # as it stands, with the slack
    standing: Standing
    slack: int
    wish: int
    wants: Sequence[int]  # of the calls that wait


class Answer(NamedTuple):
    claim: Claim
    slack: int
    elsewhere: int
    spent: Sequence[Spent]


class Share:
    def __init__(self, standing: Standing, day: int) -> None:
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

    def follow(self, standing: Standing) -> None:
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

    def request(self, written_until: float, *, is_in_use: bool) -> Request:
        while self._unwritten and self._unwritten[0][0] < written_until:
            self._unwritten.popleft()
        needed = self._out + sum(cost for _, cost in self._unwritten)
        self.slack = max(self.slack, 0) if is_in_use else 0
        wish = 2 * needed + _HOLDS_AHEAD * max([self._largest, *self.wants]) if is_in_use else 0
        claim = Claim(self.standing.cap.account, self.day, needed + self.slack, self.is_waiting)
        request = Request(claim, self.standing, self.slack, wish, self.wants if is_in_use else [])
        self.is_waiting, self.wants = False, []
        return request

    def take_up(self, request: Request, answer: Answer) -> None:
        """Calls have come and gone since the request."""
        self.is_known = True
        if answer.slack < request.slack:
            self.slack = min(self.slack, answer.slack)
        elif request.standing.cap.budget == self.standing.cap.budget:
            self.slack += answer.slack - request.slack


def divide(request: Request, own: Sequence[Claim], others: Sequence[Claim], spent: Sequence[Spent]) -> Answer:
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
    return Answer(claim, slack, elsewhere, spent)
