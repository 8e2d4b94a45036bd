"""Verifies a whole database against its ledger."""

from collections.abc import Callable, Iterator
from typing import Any

from sqlalchemy import Connection, func, select

from counterfoil.ledger.checkpoint import Checkpoint, VerifierKey
from counterfoil.ledger.errors import Tampered, Unverifiable
from counterfoil.ledger.verifier import LedgerVerifier, Report, TrustAnchors, entry_error
from counterfoil.records.blobs import HOLE, blob_digest
from counterfoil.store.codec import Codec, CorruptValue
from counterfoil.store.ledger import entries
from counterfoil.store.ledger.tree import Head, all_keys, stored_nodes
from counterfoil.store.logs.dimensions import CallDimensions
from counterfoil.store.rows import select_by_ids
from counterfoil.store.schema import blobs, bodies, call_kinds, ledger_leaves, request_logs, usage_records
from counterfoil.store.sdk_records import check_chains

_BLOBS_AT_ONCE = 200
_KIND = usage_records.c.keys().index("kind_id")


def steps(connection: Connection) -> int:
    """Return the total amount of progress that `check_database` reports."""
    return Head.read(connection).tree.size + connection.execute(select(func.count(blobs.c.id))).scalar_one()


def check_database(connection: Connection, trust: TrustAnchors, advance: Callable[[int], None]) -> Report:
    """Verify everything, or raise `Tampered` or `Unverifiable`. The connection must be a snapshot."""
    head, signed = Head.read(connection), [key.checked() for key in all_keys(connection)]
    verifier = LedgerVerifier(entries.purges(connection), [checkpoint for _, checkpoint in signed], trust)
    kind_rows = connection.execute(select(call_kinds))
    kinds = {kind_id for kind_id, *kind in kind_rows if CallDimensions(*kind).id() == kind_id}
    bad_blobs = _bad_blobs(connection, advance)
    audit_rows = 0
    last_id = connection.scalar(select(func.max(ledger_leaves.c.id))) or 0
    for start in range(0, last_id, entries.BATCH_SIZE):
        for stored in entries.between(connection, start, start + entries.BATCH_SIZE):
            leaf = verifier.next_leaf(entry := stored.entry)
            completed = verifier.add(entry, leaf)
            if not bad_blobs.isdisjoint(stored.blob_ids):
                raise entry_error(entry, "its request or its response was changed")
            if entry.usage and stored.usage_row[_KIND] not in kinds:
                raise entry_error(entry, "its row of call_kinds was changed")
            audit_rows += (is_audit := leaf.log_type == "audit")
            if stored.sequence_number != (audit_rows if is_audit else None):
                raise entry_error(entry, "its place in the audit chain was changed")
            if stored.nodes != stored_nodes(completed):
                raise entry_error(entry, "the tree's hash here does not fit this entry, or one of the 15 before it")
        if verifier.tree.size < min(start + entries.BATCH_SIZE, last_id):
            raise Tampered(f"Entry {verifier.tree.size} is missing.")
        advance(verifier.tree.size - start)
    report = verifier.finish()
    _check_ends(connection, head, verifier, audit_rows)
    check_chains(connection)
    _add_signatures(report, signed, trust)
    report.not_established.append("That the totals, the spend, the indexes and the keys agree with the records.")
    return report


def _check_ends(connection: Connection, head: Head, verifier: LedgerVerifier, audit_rows: int) -> None:
    size = verifier.tree.size
    if size < head.tree.size:
        raise Tampered(f"Entry {size} is missing.")
    found = size, verifier.tree.peaks, verifier.logged_us, audit_rows
    if (head.tree.size, head.tree.peaks, head.logged_us, head.sequence_number) != found:
        raise Tampered("The head of the ledger does not fit its last entries.")
    for table in (usage_records, request_logs, bodies, ledger_leaves):
        for is_outside in (table.c.id < 1, table.c.id > size):
            if (stray := connection.scalar(select(table.c.id).where(is_outside).limit(1))) is not None:
                raise Tampered(f"The row of {table.name} with the id {stray} is not in the ledger.")
    if not size:
        raise Unverifiable("Its ledger is empty, and so shows nothing.")


def _add_signatures(report: Report, signed: list[tuple[VerifierKey, Checkpoint]], trust: TrustAnchors) -> None:
    if trust.key is None:
        return
    if not (sizes := [checkpoint.size for key, checkpoint in signed if key == trust.key]):
        raise Tampered("The given key has never signed this ledger. It was replaced, or the key is another's.")
    size = max(*sizes, trust.signed_size)
    report.established.append(f"The first {size:,} entries are signed by the given key.")
    if size < report.size:
        rotation = "" if signed[-1][0] == trust.key else f" The key is now {signed[-1][0]}"
        report.not_established.append(
            f"Who wrote the entries from {size:,} on. That key has not signed them.{rotation}"
        )


def _bad_blobs(connection: Connection, advance: Callable[[int], None]) -> set[int]:
    """Return the blobs that do not match their digests, and all their ancestors."""
    found = set()
    for batch in _all_blobs(connection):
        children = {blob.id: _child_ids(blob.children) for blob in batch}
        query, unpack = select(blobs.c.id, blobs.c.digest), Codec().unpack
        needed = {child for ids in children.values() for child in ids}
        digests = {row.id: row.digest for row in select_by_ids(connection, query, needed)}
        for blob in batch:
            held = [digests.get(child, b"") for child in children[blob.id]]
            try:
                text = unpack(blob.data)
                if text.count(HOLE) != len(held) or blob_digest(text, held) != blob.digest:
                    found.add(blob.id)
            except CorruptValue:
                found.add(blob.id)
        advance(len(batch))
    # By the blobs' own lists of children, since the table of links may have been changed too.
    known = 0
    while len(found) > known:
        known = len(found)
        for batch in _all_blobs(connection):
            found |= {blob.id for blob in batch if found.intersection(_child_ids(blob.children))}
    return found


def _all_blobs(connection: Connection) -> Iterator[list[Any]]:
    query = select(blobs).order_by(blobs.c.id).limit(_BLOBS_AT_ONCE)
    batch = connection.execute(query).all()
    while batch:
        yield list(batch)
        batch = connection.execute(query.where(blobs.c.id > batch[-1].id)).all()


def _child_ids(children: str) -> list[int]:
    return [int(child) if child.isdecimal() and len(child) < 19 else 0 for child in children.split()]
