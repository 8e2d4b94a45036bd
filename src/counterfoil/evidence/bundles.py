"""Writes an evidence bundle for a run or a period."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from heapq import merge
from typing import Annotated

from pydantic import BaseModel, Field

from counterfoil.access.context import ServiceContext
from counterfoil.access.workspaces import WorkspaceName, one_run
from counterfoil.core.errors import HttpError
from counterfoil.evidence.checkpoints import CheckpointSigner
from counterfoil.formats import bundle
from counterfoil.ledger.merkle import cover
from counterfoil.logs.export import Chunk
from counterfoil.logs.query import Text, parse_period
from counterfoil.store.codec import CorruptValue
from counterfoil.store.content import blobs
from counterfoil.store.database import Connection
from counterfoil.store.ledger import entries
from counterfoil.store.ledger.tree import Head, logged_at, subtree_hashes
from counterfoil.store.logs.filters import LogFilter


class BundleQuery(BaseModel, extra="forbid"):
    """What an evidence bundle covers. With no run and no dates, it is the whole ledger."""

    run: Annotated[Text | None, Field(description="A correlation id or a session id.")] = None
    workspace: WorkspaceName = None
    start_date: Text | None = None
    end_date: Text | None = None
    bodies: bool = False
    kept_size: Annotated[int | None, Field(ge=1, description="The size of a checkpoint to verify against.")] = None

    def period(self) -> bundle.Period | None:
        period = bundle.Period(*parse_period(start_date=self.start_date, end_date=self.end_date))
        if self.run is not None and (not self.run or period != bundle.Period(None, None)):
            raise HttpError(422, "invalid_request", "A bundle is of one run or of a period, not both.", param="run")
        if self.workspace and not self.run:
            message = "A period's bundle covers every workspace, so `workspace` needs `run`."
            raise HttpError(422, "invalid_request", message, param="workspace")
        if period.start_us is not None and period.ends_before(period.start_us):
            raise HttpError(422, "invalid_request", "The period ends before it starts.", param="end_date")
        return None if self.run else period


class Bundle:
    """One export of an evidence bundle. Creating it validates the query and writes an audit row."""

    def __init__(self, context: ServiceContext, checkpoints: CheckpointSigner, query: BundleQuery) -> None:
        self._database = context.database
        self._checkpoints = checkpoints
        self._query = query
        self._period = query.period()
        context.await_records()
        with context.database.read() as connection:
            self._run = one_run(connection, context.caller, LogFilter(workspace=query.workspace, run_id=query.run))
        if query.run and not self.count():
            raise HttpError(404, "run_not_found", "No record has that correlation id or session id.", param="run")
        # This entry also shows that nothing was written between the end of a period and now.
        context.audit_intent("ledger", "export", **query.model_dump(exclude_none=True))

    def count(self) -> int:
        with self._database.read() as connection:
            return len(self._positions(connection, Head.read(connection).tree.size))

    def chunks(self) -> Iterator[Chunk]:
        """Yield the bundle. A database snapshot stays open until the last chunk."""
        query = self._query
        with self._checkpoints.signed() as (connection, signed):
            purges, positions = entries.purges(connection).by_position, self._positions(connection, signed.size)
            if isinstance(positions, range):
                edges = (edge for edge in (positions.start - 1, positions.stop) if 0 <= edge < signed.size)
                leaf_only = {*edges, *(position for position in purges if position not in positions)}
            else:
                positions, leaf_only = [position for position in positions if position not in purges], set(purges)
            key = str(self._checkpoints.key)
            header = bundle.Header(
                bundle.FORMAT, bundle.VERSION, key, signed.note, query.run, self._period, query.bodies
            )
            yield Chunk(0, bundle.encode(header))
            for position, each in purges.items():
                yield Chunk(0, bundle.encode(bundle.PurgeLine(position, each.row.decode())))
            for line in _TreeWriter(connection, query).lines(positions, leaf_only, signed.size):
                yield Chunk(isinstance(line, bundle.EntryLine) and line.index not in leaf_only, bundle.encode(line))
            yield Chunk(0, bundle.encode(bundle.EndLine()))

    def _positions(self, connection: Connection, size: int) -> Sequence[int]:
        if self._period:
            return _positions_in(connection, self._period, size)
        return entries.positions(connection, self._run)


def _positions_in(connection: Connection, period: bundle.Period, size: int) -> range:
    everything, read_time = range(size), partial(logged_at, connection)
    start = 0 if period.start_us is None else bisect_left(everything, period.start_us, key=read_time)
    return range(start, size if period.end_us is None else bisect_right(everything, period.end_us, key=read_time))


class _TreeWriter:
    """Covers the whole Merkle tree with the exported entries and, between them, the hashes of the subtrees left out."""

    def __init__(self, connection: Connection, query: BundleQuery) -> None:
        self._connection = connection
        self._query = query
        self._digests: dict[int, bytes] = {}  # of the blobs written so far, by id

    def lines(self, positions: Iterable[int], leaf_only: set[int], size: int) -> Iterator[bundle.Line]:
        """Yield the tree in order. Entries in `leaf_only` are written without their parts."""
        reached = 0
        for stored in entries.at(self._connection, merge(positions, sorted(leaf_only))):
            entry = stored.entry
            yield from self._subtrees(reached, entry.position)
            reached = entry.position + 1
            if entry.position in leaf_only:
                yield bundle.EntryLine(entry.position, entry.leaf)
                continue
            content = entry.part_text("content") if self._query.bodies else None
            if content:
                yield from self._blobs(stored.blob_ids)
            yield bundle.EntryLine(
                entry.position, entry.leaf, entry.part_text("usage"), entry.part_text("row"), content
            )
        yield from self._subtrees(reached, size)

    def _subtrees(self, start: int, end: int) -> Iterator[bundle.SubtreeLine]:
        if start < end:
            split = min(max(self._query.kept_size or 0, start), end)
            subtrees = [*cover(start, split), *cover(split, end)]
            yield from map(
                bundle.SubtreeLine, (each.level for each in subtrees), subtree_hashes(self._connection, subtrees)
            )

    def _blobs(self, blob_ids: Sequence[int]) -> Iterator[bundle.BlobLine]:
        """Yield each blob once, after its children."""
        unwritten = {blob_id for blob_id in blob_ids if blob_id not in self._digests}
        for blob_id, (text, child_ids) in blobs.read_blobs(self._connection, unwritten).items():
            if blob_id not in self._digests:
                self._digests[blob_id] = b""  # so that a damaged store cannot cause endless recursion
                yield from self._blobs(child_ids)
                line = bundle.BlobLine.of(text, tuple(self._digests.get(child, b"") for child in child_ids))
                if (digest := line.digest()) is None:
                    raise CorruptValue("A stored request or response is damaged.")
                self._digests[blob_id] = digest
                yield line
