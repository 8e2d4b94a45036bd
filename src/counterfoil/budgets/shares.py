"""How much of a strict cap a call may reserve, so that it is neither cut short nor keeps other calls out."""

from typing import NamedTuple

from counterfoil.pricing.cost import CostBound

_AMPLE_TOKENS = 16_384  # few responses are longer, so a call does not wait for more
_FAIR_TOKENS = 4096  # a call is told to retry rather than given less for the sake of other calls


class Funds(NamedTuple):
    """Where the tightest of a call's caps stands. Amounts are in picodollars."""

    cap: int
    left: int  # not spent
    room: int  # neither spent nor reserved
    waiting_calls: int  # besides this one


def fits_unchanged(bound: CostBound, room: int) -> bool:
    return bound.amount <= (room // 2 if bound.is_open_ended else room)


def choose_share(bound: CostBound, funds: Funds, *, may_wait: bool) -> int | None:
    """Return the most that a call may reserve if it does not fit unchanged, or None if it must wait for other calls.

    The call's least amount must fit in what is left.
    """
    alone, half = _share_alone(bound, funds), funds.room // 2
    fair = min(alone, bound.least_amount_for(_FAIR_TOKENS))
    if funds.room == funds.left:
        return max(half, fair) if funds.waiting_calls else alone
    if may_wait:
        can_get_all = not bound.is_open_ended and bound.amount <= funds.left  # once the other calls have ended
        return None if can_get_all or half < min(alone, bound.least_amount_for(_AMPLE_TOKENS)) else half
    share = max(funds.room // (funds.waiting_calls + 1 + bound.is_open_ended), fair)
    return share if share <= funds.room else None


def _share_alone(bound: CostBound, funds: Funds) -> int:
    """Return what a call would get if no other were open. One with no output limit leaves half for later calls."""
    if not bound.is_open_ended:
        return funds.left
    # If the input takes most of that half, keeping to it would cut the answer short while money is free.
    fits_in_half = bound.least_amount <= funds.cap // 2 and bound.least_amount_for(0) <= funds.cap // 4
    most = min(funds.left, funds.cap // 2) if fits_in_half else funds.left
    return max(funds.left // 2, min(most, bound.least_amount_for(_FAIR_TOKENS)))
