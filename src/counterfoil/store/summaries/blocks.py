"""Divides the log into blocks of consecutive ids, and finds the blocks that may contain a text."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from sqlalchemy import ColumnElement, Connection, and_, case, delete, false, func, literal, or_, select

from counterfoil.store.database import advance, counter_value, is_sqlite
from counterfoil.store.schema import block_ids, log_blocks, run_totals
from counterfoil.store.summaries.packing import one_line

SIZE = 2000  # stored summaries depend on it
MAX_RANGES = 100  # in one condition
_GROWTH = 4
_block, _ids = log_blocks.c, block_ids.c

Range = tuple[int, int]  # inclusive


class Candidates(NamedTuple):
    """The ranges of record ids outside of which a text is in no id, and in no endpoint or error message."""

    for_ids: Sequence[Range]
    for_errors: Sequence[Range]
    last_id: int

    def among(self, blocks: Iterable[int]) -> "Candidates":
        """Narrow them to some blocks."""
        among = set(blocks).intersection
        for_ids, for_errors = among(blocks_in(self.for_ids)), among(blocks_in(self.for_errors))
        return Candidates(covering(for_ids), covering(for_errors), self.last_id)


def ids_of(first_block: int, last_block: int) -> Range:
    return first_block * SIZE + 1, (last_block + 1) * SIZE


def block_of(record_id: int) -> int:
    return (record_id - 1) // SIZE


def lock(connection: Connection) -> None:
    """Stop others from building or deleting summaries until the commit."""
    advance(connection, "summaries", by=0)


def forget(connection: Connection, record_ids: Iterable[int]) -> None:
    """Delete the summaries that cover these records. Call it in the transaction that deletes their rows."""
    lock(connection)
    blocks = set(map(block_of, record_ids))
    for table in (log_blocks, block_ids, run_totals):
        connection.execute(delete(table).where(table.c.block.in_(blocks)))


def candidates(
    connection: Connection, text: str, id_names: Sequence[str], start_us: int | None, end_us: int | None, after_id: int
) -> Candidates:
    """Find where to look for a text, in any case, among the records of a period that come after an id."""
    first, last_id = block_of(after_id + 1), counter_value(connection, "records")
    text = lower(connection, text)

    def ranges(lacks_it: ColumnElement[bool]) -> list[Range]:
        is_ruled_out = is_outside(start_us, end_us) | lacks_it
        ruled_out = set(connection.scalars(select(_block.block).where(_block.block >= first, is_ruled_out)))
        # The block after the last has the records that are written while the search runs.
        return covering(set(range(first, max(first, block_of(last_id) + 1) + 1)) - ruled_out)

    # With EXISTS, PostgreSQL may search every block, also those outside the period.
    hit = select(_ids.block).where(_ids.block == _block.block, has_id(connection, text, id_names)).limit(1)
    return Candidates(ranges(hit.scalar_subquery().is_(None)), ranges(~_has(connection, _block.errors, text)), last_id)


def nearest(
    connection: Connection, where: Candidates, from_us: int | None, *, is_oldest_first: bool
) -> Iterator[tuple[Candidates, int]]:
    """Yield more and more of the candidates, in the order of a listing that starts at a time.

    Each comes with the time at which the listing may first reach a record of the other candidates.
    """
    left = set(blocks_in([*where.for_ids, *where.for_errors]))
    if len(left) <= _GROWTH:
        return
    periods = select(*_block["block", "first_us", "last_us"]).where(_block.block >= min(left))
    ahead = []
    for block, first_us, last_us in connection.execute(periods):
        is_passed = from_us is not None and (last_us < from_us if is_oldest_first else first_us > from_us)
        if block in left and not is_passed:
            ahead.append((first_us if is_oldest_first else last_us, block))
        left.discard(block)
    ahead.sort(reverse=not is_oldest_first)
    count = 1
    while count < len(ahead):
        yield where.among([*left, *(block for _, block in ahead[:count])]), ahead[count][0]
        count *= _GROWTH


def lower(connection: Connection, text: str) -> str:
    """Return a text in the database's lower case, by which a search goes. It is not always Python's."""
    return str(connection.scalar(select(func.lower(text))))


def has_id(connection: Connection, lowered: str, id_names: Sequence[str]) -> ColumnElement[bool]:
    """Match the rows of `block_ids` that are of one of these columns, and contain a text.

    Most rows are ruled out without reading their lines: by the text's characters, or because it is too long for a part.
    """
    text = one_line(lowered)
    may_be_whole = (_ids.longest == len(text)) & literal(text.encode()).between(_ids.lowest, _ids.highest)
    may_have_it = (
        _ids.name.in_(id_names),
        (_ids.longest > len(text)) | may_be_whole,
        func.ltrim(text, _ids.characters) == "",
    )
    return case((and_(*may_have_it), _has(connection, _ids.lines, text)), else_=false())


def _has(connection: Connection, lines: ColumnElement[str], text: str) -> ColumnElement[bool]:
    position = func.instr if is_sqlite(connection) else func.strpos
    return position(lines, text) > 0


def covering(blocks: Collection[int]) -> list[Range]:
    """Return few enough ranges of record ids for one condition. They cover these blocks, and perhaps others."""
    return [ids_of(*each) for each in _at_most(MAX_RANGES, as_ranges(blocks))]


def blocks_in(ranges: Iterable[Range]) -> list[int]:
    return [block for first, last in ranges for block in range(block_of(first), block_of(last) + 1)]


def is_outside(start_us: int | None, end_us: int | None) -> ColumnElement[bool]:
    """Match the blocks that have no record in a period."""
    is_before = _block.last_us < (start_us or 0)
    return is_before if end_us is None else is_before | (_block.first_us > end_us)


def as_ranges(numbers: Collection[int]) -> list[Range]:
    """Join consecutive numbers."""
    ranges: list[Range] = []
    for number in sorted(numbers):
        first = ranges.pop()[0] if ranges and ranges[-1][1] == number - 1 else number
        ranges.append((first, number))
    return ranges


def within(number: ColumnElement[int], ranges: Iterable[Range]) -> ColumnElement[bool]:
    return or_(false(), *(number.between(*each) for each in ranges))


def _at_most(count: int, ranges: Sequence[Range]) -> list[Range]:
    """Cover some ranges with fewer, by closing all but the widest gaps."""
    if len(ranges) <= count:
        return list(ranges)
    gaps = [(before[1], after[0]) for before, after in pairwise(ranges)]
    widest = sorted(sorted(gaps, key=lambda gap: gap[0] - gap[1])[: count - 1])
    edges = [ranges[0][0], *(edge for gap in widest for edge in gap), ranges[-1][1]]
    return list(zip(edges[::2], edges[1::2], strict=True))
