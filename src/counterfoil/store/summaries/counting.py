"""Counts from the summaries the log rows that have a search's text in an id, which may be most of the log."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

from sqlalchemy import Connection, case, select, true

from counterfoil.store.logs.filters import Condition, LogFilter, has_text, searched_ids
from counterfoil.store.rows import in_batches
from counterfoil.store.schema import block_ids, log_blocks, usage_records
from counterfoil.store.summaries import blocks
from counterfoil.store.summaries.packing import Packed

_BLOCKS_AT_ONCE = 50
_block, _ids = log_blocks.c, block_ids.c


class PartialCount(NamedTuple):
    """A number of matching rows. The other matches are the rows of `rest` that meet `is_uncounted`."""

    calls: int
    rest: LogFilter
    is_uncounted: Condition


def count_by_id(connection: Connection, filters: LogFilter) -> PartialCount | None:
    """Count what the summaries can, or return None if the filter asks for more than they tell."""
    text, where, others = filters.search, filters.candidates, replace(filters, search=None)
    # Packing makes a line break and a tab alike.
    if not (text and text.isprintable() and where) or others.names_calls or others.needs_log_rows:
        return None
    if filters.scans_after_id:
        return None
    candidates = blocks.blocks_in(where.for_ids)
    counts = dict(_counts(connection, filters, text, candidates))
    unread = blocks.covering(set(candidates) - counts.keys())
    lacks_it = has_text(connection, searched_ids(text), text).is_not(true())
    return PartialCount(
        sum(counts[block] for block in counts.keys() - blocks.blocks_in(unread)),
        replace(filters, candidates=where._replace(for_ids=unread)),
        blocks.within(usage_records.c.id + 0, unread) | lacks_it,
    )


def _counts(
    connection: Connection, filters: LogFilter, text: str, candidates: Sequence[int]
) -> Iterator[tuple[int, int]]:
    """Yield each of these blocks that has a summary and lies in the period, with its number of matches."""
    kinds = set(map(str, connection.scalars(filters.kind_ids())))
    lowered = blocks.lower(connection, text)
    # As a condition of the join, PostgreSQL would test the ids of every block for each batch.
    lines = case((blocks.has_id(connection, lowered, [each.name for each in searched_ids(text)]), _ids.lines))
    query = select(*_block["block", "kinds", "kind_indexes"], lines.label("lines"), _ids.indexes)
    query = query.outerjoin(block_ids, _ids.block == _block.block).order_by(_block.block)
    query = query.where(*filters.during(_block.first_us), *filters.during(_block.last_us))
    for batch in in_batches(candidates, _BLOCKS_AT_ONCE):
        rows = connection.execute(query.where(_block.block.in_(batch))).all()
        for (block, *of_kinds), columns in groupby(rows, key=lambda row: row[:3]):
            with_text = 0
            for ids in (Packed(row.lines, row.indexes) for row in columns if row.lines):
                with_text |= ids.records([lowered in line for line in ids.lines.split("\n")])
            packed = Packed(*of_kinds)
            yield block, (with_text & packed.records(map(kinds.__contains__, packed.lines.split("\n")))).bit_count()
