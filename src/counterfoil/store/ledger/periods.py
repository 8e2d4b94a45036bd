"""Finds the entries that were written in a period. Their times only grow, except where the clock was set back."""

from bisect import bisect_left, bisect_right
from itertools import pairwise
from typing import NamedTuple

from sqlalchemy import Connection

from counterfoil.core.clock import now_us
from counterfoil.store.ledger.tree import Head, clock_steps, follow_clock, logged_at


class PeriodEntries(NamedTuple):
    """Where a period's entries are in the ledger."""

    ranges: list[range]  # in order of their starts. They may overlap
    edges: list[int]  # the entries whose times show that the others lie outside the period


def find_period(connection: Connection, start_us: int, end_us: int) -> PeriodEntries:
    """Find the entries of an inclusive period. The caller must hold `lock_records`, and then append an entry."""
    head = Head.read(connection)
    follow_clock(connection, head, at_once=True)
    head.write(connection)
    size, steps = head.tree.size, clock_steps(connection)

    def time_of(position: int) -> int:
        return head.logged_us if position >= size else logged_at(connection, position) if position >= 0 else 0

    def duration(positions: range) -> int:
        return time_of(positions[-1]) - time_of(positions[0])

    stretches = [range(start, end) for start, end in pairwise([0, *steps, size + 1])]
    ranges, edges = [], {side for step in steps for side in (step - 1, step)}
    for stretch in stretches:
        found = stretch[bisect_left(stretch, start_us, key=time_of) : bisect_right(stretch, end_us, key=time_of)]
        ranges.append(found)
        edges |= {edge for edge in (found.start - 1, found.stop) if edge in stretch}
    for before, after in pairwise(stretches):
        # Either the clock was ahead before the step, or it was behind after it. The shorter fault is the likelier one.
        left_us, reached_us = time_of(before[-1]), time_of(after[0])
        ahead = before[bisect_right(before, reached_us, key=time_of) :]
        behind = after[: bisect_left(after, left_us, key=time_of)]
        misdated = ahead if left_us > now_us() or duration(ahead) <= duration(behind) else behind
        if time_of(misdated.start - 1) <= end_us and start_us <= time_of(misdated.stop):
            ranges.append(misdated)
    ranges = [range(each.start, min(each.stop, size)) for each in ranges]
    outside = [edge for edge in sorted(edges) if edge < size and not any(edge in each for each in ranges)]
    return PeriodEntries(sorted(filter(None, ranges), key=lambda each: each.start), outside)
