"""Verifies the audit chain: each row's hash, each link, and that the chain is all there."""

from collections.abc import Iterator

import msgspec
from sqlalchemy import Connection, select

from counterfoil.ledger import chain
from counterfoil.ledger.checker import Checker, Trust
from counterfoil.ledger.errors import Tampered
from counterfoil.ledger.leaf import Leaf
from counterfoil.store import entries
from counterfoil.store.audit_chain import content_hash
from counterfoil.store.codec import Damaged
from counterfoil.store.details import DetailsCodec
from counterfoil.store.entries import Stored
from counterfoil.store.filters import LogFilter
from counterfoil.store.parts import DETAILS
from counterfoil.store.schema import ledger_leaves, request_logs
from counterfoil.store.tree import Head


class Fault(msgspec.Struct, omit_defaults=True):
    sequence: int | None
    error: str
    expected: str | None = None
    actual: str | None = None


class AuditCheck:
    """Of the rows from `start` to `end`. The connection must be a snapshot."""

    def __init__(self, connection: Connection, start: int, end: int | None) -> None:
        self._connection = connection
        self._start, self._end = start, end
        self._codec = DetailsCodec()
        self.verified = 0

    def faults(self) -> Iterator[Fault]:
        try:
            yield from self._faults()
        except Tampered as error:
            yield Fault(None, str(error))

    def _faults(self) -> Iterator[Fault]:
        head = Head.read(self._connection)
        checker = Checker(entries.purges(self._connection), [], Trust())
        last = head.sequence_number if self._end is None else min(self._end, head.sequence_number)
        link = chain.GENESIS if self._start == 1 else None  # None after a row that is gone
        for sequence, stored in self._rows(max(self._start - 1, 1), last):
            if sequence >= self._start:
                faults = list(self._faults_of(sequence, stored, link, checker))
                self.verified += bool(not faults and stored and stored.entry.row)
                yield from faults
            link = chain.link_hash(*stored.log_row[-3:]) if stored and stored.entry.row else None
        if last == head.sequence_number and link not in (None, head.link_hash):
            yield Fault(last, "The chain does not end at its recorded head.", head.link_hash, link)
        yield from self._strays()

    def _rows(self, first: int, last: int) -> Iterator[tuple[int, Stored | None]]:
        for start in range(first, last + 1, entries.AT_ONCE):
            end = min(start + entries.AT_ONCE - 1, last)
            found = entries.where(self._connection, ledger_leaves.c.sequence_number.between(start, end))
            by_sequence = {stored.sequence_number: stored for stored in found}
            yield from ((sequence, by_sequence.get(sequence)) for sequence in range(start, end + 1))

    def _faults_of(self, sequence: int, stored: Stored | None, link: str | None, checker: Checker) -> Iterator[Fault]:
        if stored is None or (leaf := Leaf.decode(stored.entry.leaf)) is None:
            yield Fault(sequence, "The row is missing from the ledger.")
            return
        if stored.entry.usage and stored.entry.row:
            *_, recorded, previous = stored.log_row
            if link not in (None, previous):
                yield Fault(sequence, "The row does not link to the one before it.", link, previous)
            if (computed := self._content_hash(stored)) != recorded:
                yield Fault(sequence, "The row does not match its content hash.", computed, recorded)
                return
        try:
            checker.check_parts(stored.entry, leaf)
        except Tampered as error:
            yield Fault(sequence, str(error))

    def _content_hash(self, stored: Stored) -> str | None:
        try:
            return content_hash(stored.usage_row, stored.log_row, self._codec.details(stored.log_row[DETAILS]))
        except (Damaged, msgspec.DecodeError, TypeError):
            return None  # no row that the gateway wrote is unreadable

    def _strays(self) -> Iterator[Fault]:
        """Rows that show as audit rows, and have no place in the chain."""
        log, leaf = request_logs.c, ledger_leaves.c
        is_chained = select(leaf.id).where(leaf.id == log.id, leaf.sequence_number.is_not(None)).exists()
        is_audit = log.kind_id.in_(LogFilter({"log_type": "audit"}).kind_ids())
        for sequence in self._connection.scalars(select(log.sequence_number).where(is_audit, ~is_chained)):
            if sequence is None or self._start <= sequence <= (self._end or sequence):
                yield Fault(sequence, "The row is not in the chain.")
