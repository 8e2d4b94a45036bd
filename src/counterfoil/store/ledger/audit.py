"""Hashes audit rows, and verifies their chain: each row's hash, each link, and that no row is missing."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from sqlalchemy import Connection, func, select

from counterfoil.core import money
from counterfoil.ledger import chains
from counterfoil.ledger.errors import Tampered
from counterfoil.ledger.leaf import LOG_TYPE_AT, Leaf
from counterfoil.ledger.verifier import LedgerVerifier, TrustAnchors
from counterfoil.store.codec import CorruptValue
from counterfoil.store.ledger import entries
from counterfoil.store.ledger.entries import CHAIN, DETAILS, StoredEntry
from counterfoil.store.ledger.tree import Head
from counterfoil.store.logs.details import Details, DetailsCodec
from counterfoil.store.logs.filters import LogFilter
from counterfoil.store.schema import ledger_leaves, request_logs, usage_records

_EVENT_FIELDS = ("event_type", "action_category", "resource_type", "resource_id")
_leaf = ledger_leaves.c
_IS_CHAINED = _leaf.sequence_number.is_not(None)


def content_hash(usage_row: Sequence[object], log_row: Sequence[object], details: Details) -> str:
    """Hash an audit row, with each field as the API shows it. An audit row has no tokens and no bodies."""
    row: dict[str, Any] = dict(zip(usage_records.c.keys(), usage_row, strict=True))
    row |= zip(request_logs.c.keys(), log_row, strict=False)
    return chains.content_hash(
        {
            **row,
            **dict.fromkeys(("total_tokens", "request_body", "response_body")),
            **{name: getattr(details.event, name, None) for name in _EVENT_FIELDS},
            **{name: getattr(details, name) for name in ("server_hostname", "request_headers", "response_headers")},
            "user_id": row["member_id"],
            "user_agent": details.request_headers.get("user-agent"),
            "service_name": "counterfoil",
            "timestamp": row["timestamp_us"] / 1_000_000,
            "cost_usd": money.to_usd(row["cost"]),
            "cache_savings_usd": money.to_usd(row["cache_savings"]),
            "cached_prompt_tokens": row["cache_read_input_tokens"],
        }
    )


class ChainFault(msgspec.Struct, omit_defaults=True):
    """One fault in the audit chain, as the API reports it."""

    sequence: int | None
    error: str
    expected: str | None = None
    actual: str | None = None


class AuditCheck:
    """Verifies the audit rows with sequence numbers from `start` to `end`. The connection must be a snapshot."""

    def __init__(self, connection: Connection, start: int, end: int | None) -> None:
        self._connection = connection
        self._start, self._end = start, end
        self._codec = DetailsCodec()
        self.verified = 0

    def faults(self) -> Iterator[ChainFault]:
        try:
            yield from self._faults()
        except Tampered as error:
            yield ChainFault(None, str(error))

    def _faults(self) -> Iterator[ChainFault]:
        head = Head.read(self._connection)
        verifier = LedgerVerifier(entries.purges(self._connection), [], TrustAnchors())
        highest = self._connection.scalar(select(func.max(_leaf.sequence_number)).where(_IS_CHAINED))
        length = max(head.sequence_number, highest or 0)
        last = length if self._end is None else min(self._end, length)
        link = chains.AUDIT_GENESIS if self._start == 1 else None  # None after a row that is gone
        for sequence, stored in self._rows(max(self._start - 1, 1), last):
            if sequence >= self._start:
                faults = list(self._row_faults(sequence, stored, link, verifier))
                self.verified += bool(not faults and stored and stored.entry.row)
                yield from faults
            link = chains.link_hash(*stored.log_row[CHAIN]) if stored and stored.entry.row else None
        if last == length and (length != head.sequence_number or link not in (None, head.link_hash)):
            yield ChainFault(last, "The chain does not end at its recorded head.", head.link_hash, link)
        if last == length and self._has_unchained_tail():
            yield ChainFault(last + 1, "The ledger has audit entries after the end of the chain.")
        yield from self._strays()

    def _rows(self, first: int, last: int) -> Iterator[tuple[int, StoredEntry | None]]:
        for start in range(first, last + 1, entries.BATCH_SIZE):
            end = min(start + entries.BATCH_SIZE - 1, last)
            found = entries.where(self._connection, _leaf.sequence_number.between(start, end))
            by_sequence = {stored.sequence_number: stored for stored in found}
            yield from ((sequence, by_sequence.get(sequence)) for sequence in range(start, end + 1))

    def _row_faults(
        self, sequence: int, stored: StoredEntry | None, link: str | None, verifier: LedgerVerifier
    ) -> Iterator[ChainFault]:
        if stored is None or (leaf := Leaf.decode(stored.entry.leaf)) is None:
            yield ChainFault(sequence, "The row is missing from the ledger.")
            return
        if stored.entry.usage and stored.entry.row:
            _, recorded, previous = stored.log_row[CHAIN]
            if link not in (None, previous):
                yield ChainFault(sequence, "The row does not link to the one before it.", link, previous)
            if (computed := self._content_hash(stored)) != recorded:
                yield ChainFault(sequence, "The row does not match its content hash.", computed, recorded)
                return
        try:
            verifier.check_parts(stored.entry, leaf)
        except Tampered as error:
            yield ChainFault(sequence, str(error))

    def _content_hash(self, stored: StoredEntry) -> str | None:
        try:
            return content_hash(stored.usage_row, stored.log_row, self._codec.details(stored.log_row[DETAILS]))
        except (CorruptValue, msgspec.DecodeError, TypeError):
            return None  # no row that the gateway wrote is unreadable

    def _has_unchained_tail(self) -> bool:
        newest_first = select(_leaf.id).where(_IS_CHAINED).order_by(_leaf.sequence_number.desc())
        last_id = self._connection.scalar(newest_first.limit(1))
        is_audit = func.substr(_leaf.leaf, LOG_TYPE_AT + 1, type_=_leaf.leaf.type) == b"audit"
        return self._connection.scalar(select(_leaf.id).where(_leaf.id > (last_id or 0), is_audit).limit(1)) is not None

    def _strays(self) -> Iterator[ChainFault]:
        """Find the rows that are listed as audit rows, but are not in the chain."""
        log = request_logs.c
        is_chained = select(_leaf.id).where(_leaf.id == log.id, _IS_CHAINED).exists()
        is_audit = log.kind_id.in_(LogFilter({"log_type": "audit"}).kind_ids())
        for sequence in self._connection.scalars(select(log.sequence_number).where(is_audit, ~is_chained)):
            if sequence is None or self._start <= sequence <= (self._end or sequence):
                yield ChainFault(sequence, "The row is not in the chain.")
