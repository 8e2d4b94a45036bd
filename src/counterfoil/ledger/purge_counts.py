"""Checks that no more records are gone than the purges declare.

Purges overlap, and one that was interrupted is finished by the next. So the question is whether every missing record
can be assigned to a purge that covers it, without giving any purge more than its count. That is a maximum flow.
"""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

from counterfoil.ledger.errors import Tampered
from counterfoil.ledger.leaf import Leaf, PartName, Purges


class _Group(NamedTuple):
    """Missing records that exactly the same purges cover."""

    erasure: int | None  # the position of the purge that lists them. The other fields are then unused
    part: PartName = "content"
    log_type: str = ""
    earlier_purges: int = 0
    timestamp_us: int = 0  # as late as it can be without changing which purges cover it


class PurgeCounter:
    """Counts the records that have lost a part. Its memory depends only on the number of purges."""

    def __init__(self, purges: Purges) -> None:
        self._purges = purges
        self._positions = [each.position for each in purges.by_time]
        self._cutoffs = sorted({each.purge.before_us for each in purges.by_time})
        self._gone: Counter[_Group] = Counter()
        self._room = {position: each.purge.records for position, each in purges.by_position.items()}
        self._assigned: defaultdict[int, Counter[_Group]] = defaultdict(Counter)

    def add(self, position: int, leaf: Leaf, part: PartName) -> None:
        """Count a record by the first part that it has lost. A purge must cover that part."""
        if part == "content" and (erasure := self._purges.listing(position)) is not None:
            self._gone[_Group(erasure)] += 1
        else:
            latest_us = self._cutoffs[bisect_right(self._cutoffs, leaf.timestamp_us)] - 1
            self._gone[_Group(None, part, leaf.log_type, bisect_right(self._positions, position), latest_us)] += 1

    def check(self) -> None:
        """Raise `Tampered` if more records are gone than the purges can account for."""
        for group, count in self._gone.items():
            while count:
                count -= self._assign(group, count)

    def _assign(self, group: _Group, count: int) -> int:
        """Assign up to `count` records to a purge, moving others to make room. Return how many were assigned."""
        paths: dict[_Group, list[tuple[_Group, int]]] = {group: []}
        queue, full = [group], set()
        for current in queue:
            for purge in self._covering(current):
                path = [*paths[current], (current, purge)]
                if self._room[purge] > 0:
                    return self._move(path, min(count, self._room[purge]))
                full.add(purge)
                for other in (+self._assigned[purge]).keys() - paths.keys():
                    paths[other] = path
                    queue.append(other)
        declared = sum(self._purges.by_position[purge].purge.records for purge in full)
        others = f", with {len(full) - 1:,} more that overlap it," if len(full) > 1 else ""
        gone = sum(self._gone[each] for each in paths)
        raise Tampered(f"{gone:,} records are gone, but the purge at entry {min(full)}{others} declares {declared:,}.")

    def _move(self, path: list[tuple[_Group, int]], most: int) -> int:
        displaced = [(group, purge) for (_, purge), (group, _) in pairwise(path)]
        moved = min([most, *(self._assigned[purge][group] for group, purge in displaced)])
        for group, purge in displaced:
            self._assigned[purge][group] -= moved
        for group, purge in path:
            self._assigned[purge][group] += moved
        self._room[path[-1][1]] -= moved
        return moved

    def _covering(self, group: _Group) -> Iterator[int]:
        if group.erasure is not None:
            return iter([group.erasure])
        later = self._purges.by_time[group.earlier_purges :]
        return (each.position for each in later if each.purge.covers(group.part, group.log_type, group.timestamp_us))
