"""Stores the ledger's Merkle tree, and the public keys that have signed it.

A record's leaf has the index of its id minus one. A leaf's row also holds the hashes of the subtrees that it completes,
from 16 leaves up. So an append reads one row, and a proof reads one for each level and a few leaves.
"""

import logging
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sqlalchemy import Connection, insert, select, update

from counterfoil.core.clock import iso, now_us
from counterfoil.ledger import chains
from counterfoil.ledger.checkpoint import Checkpoint, VerifierKey
from counterfoil.ledger.errors import Tampered, Unverifiable
from counterfoil.ledger.leaf import Leaf, part_digest
from counterfoil.ledger.merkle import HASH_BYTES, Frontier, Span, Subtree, cover, leaf_hash, root_hash
from counterfoil.records.record import Record
from counterfoil.store.rows import Row, fetch, insert_rows, select_by_ids
from counterfoil.store.schema import ledger_clock_steps, ledger_head, ledger_keys, ledger_leaves

logger = logging.getLogger(__name__)

Parts = tuple[bytes, bytes, bytes | None]

_LOWEST_STORED = 4  # level
_CLOCK_TOLERANCE_US = 300_000_000
_UPDATE_HEAD = update(ledger_head)


@dataclass
class Head:
    """The current end of the ledger and of the audit chain."""

    tree: Frontier
    logged_us: int
    sequence_number: int  # of the last audit row
    link_hash: str

    @classmethod
    def read(cls, connection: Connection) -> "Head":
        rows = fetch(connection, "SELECT size, peaks, logged_us, sequence_number, link_hash FROM ledger_head")
        if len(rows) != 1 or len(rows[0].peaks) != HASH_BYTES * int(rows[0].size).bit_count():
            raise Tampered("The head of the ledger is missing or damaged.")
        size, peaks, *rest = rows[0]
        return cls(Frontier(size, (peaks[at : at + HASH_BYTES] for at in range(0, len(peaks), HASH_BYTES))), *rest)

    def write(self, connection: Connection) -> None:
        values = self.tree.size, b"".join(self.tree.peaks), self.logged_us, self.sequence_number, self.link_hash
        connection.execute(_UPDATE_HEAD, dict(zip(ledger_head.c.keys(), values, strict=True)))

    def link(self, content_hash: str) -> tuple[int, str, str]:
        """Append an audit row to the chain. Return its sequence number, its content hash and the previous hash."""
        self.sequence_number += 1
        link = self.sequence_number, content_hash, self.link_hash
        self.link_hash = chains.link_hash(*link)
        return link


def add_leaves(connection: Connection, head: Head, new: Sequence[tuple[Record, Parts, object]]) -> None:
    """Append a leaf for each record. Each comes with its parts, and its audit sequence number or None."""
    follow_clock(connection, head, at_once=new[0][0].log_type == "audit")
    rows: list[Row] = []
    for record, parts, sequence_number in new:
        usage, row, content = map(part_digest, parts)
        leaf = Leaf(head.logged_us, record.timestamp_us, usage, row, content, record.log_type).encode()
        nodes = stored_nodes(head.tree.add(leaf_hash(leaf)))
        rows.append((head.tree.size, leaf, nodes, sequence_number))
    insert_rows(connection, ledger_leaves, rows)
    head.write(connection)


def follow_clock(connection: Connection, head: Head, *, at_once: bool) -> None:
    """Set the time of the next entry. It goes back only after a large jump of the clock, which is recorded as a step.

    Unless `at_once`, steps are some minutes apart, so that nodes whose clocks disagree do not record one at every turn.
    """
    if head.logged_us - (now := now_us()) <= _CLOCK_TOLERANCE_US:
        head.logged_us = max(head.logged_us, now)
        return
    last_step_times = (logged_at(connection, step) for step in clock_steps(connection)[-1:])
    if at_once or all(abs(now - step_us) > _CLOCK_TOLERANCE_US for step_us in last_step_times):
        message = "The clock went back from %s to %s at ledger entry %d. Records near it may have the wrong time."
        logger.warning(message, iso(head.logged_us), iso(now), head.tree.size)
        connection.execute(insert(ledger_clock_steps).values(id=head.tree.size + 1))
        head.logged_us = now


def clock_steps(connection: Connection) -> list[int]:
    """Return the positions of the entries that are dated before the one that they follow, in order."""
    return sorted(step_id - 1 for step_id in connection.scalars(select(ledger_clock_steps.c.id)))


def stored_nodes(completed: list[bytes]) -> bytes | None:
    return b"".join(completed[_LOWEST_STORED:]) if len(completed) > _LOWEST_STORED else None


def subtree_hashes(connection: Connection, subtrees: Sequence[Subtree]) -> list[bytes]:
    def leaf_ids(subtree: Subtree) -> Iterable[int]:
        return [subtree.end] if subtree.level >= _LOWEST_STORED else range(subtree.start + 1, subtree.end + 1)

    needed = {leaf_id for subtree in subtrees for leaf_id in leaf_ids(subtree)}
    rows = {row.id: row for row in select_by_ids(connection, select(ledger_leaves), needed)}
    if missing := needed - rows.keys():
        raise Tampered(f"Entry {min(missing) - 1} is missing.")
    hashes = []
    for subtree in subtrees:
        if subtree.level >= _LOWEST_STORED:
            offset = (subtree.level - _LOWEST_STORED) * HASH_BYTES
            hashes.append((rows[subtree.end].nodes or b"")[offset : offset + HASH_BYTES])
        else:
            small = Frontier()
            for leaf_id in leaf_ids(subtree):
                small.add(leaf_hash(rows[leaf_id].leaf))
            hashes.append(small.root)
    return hashes


def proof(connection: Connection, path: Sequence[Span]) -> list[bytes]:
    covers = [list(cover(*span)) for span in path]
    hashes = iter(subtree_hashes(connection, [subtree for each in covers for subtree in each]))
    return [root_hash([next(hashes) for _ in each]) for each in covers]


def has_grown_from(connection: Connection, head: Head, size: int, root: bytes) -> bool:
    if size > head.tree.size:
        return False
    before, since = list(cover(0, size)), list(cover(size, head.tree.size))
    tree = Frontier(size, subtree_hashes(connection, before))
    if tree.root != root:
        return False
    for subtree, digest in zip(since, subtree_hashes(connection, since), strict=True):
        tree.add(digest, subtree.level)
    return tree.root == head.tree.root


def logged_at(connection: Connection, position: int) -> int:
    leaf = Leaf.decode(connection.scalar(select(ledger_leaves.c.leaf).where(ledger_leaves.c.id == position + 1)) or b"")
    if leaf is None:
        raise Tampered(f"Entry {position} is missing or damaged.")
    return leaf.logged_us


class SigningKey(NamedTuple):
    """The public half of a key that has signed the ledger, with the last checkpoint that it signed."""

    id: int
    verifier_key: str
    checkpoint: str

    def checked(self) -> tuple[VerifierKey, Checkpoint]:
        try:
            key, checkpoint = VerifierKey.parse(self.verifier_key), Checkpoint.parse(self.checkpoint)
        except Unverifiable:
            raise Tampered("A key or a checkpoint in the database is damaged.") from None
        if not checkpoint.is_signed_by(key):
            raise Tampered("A checkpoint in the database is not signed by its key.")
        return key, checkpoint


def all_keys(connection: Connection) -> list[SigningKey]:
    """Return the signing keys, oldest first."""
    return [SigningKey(*row) for row in connection.execute(select(ledger_keys).order_by(ledger_keys.c.id))]


def current_key(connection: Connection) -> SigningKey | None:
    return max(all_keys(connection), default=None)


def add_key(connection: Connection, verifier_key: str, checkpoint: str) -> None:
    connection.execute(insert(ledger_keys).values(verifier_key=verifier_key, checkpoint=checkpoint))


def save_checkpoint(connection: Connection, verifier_key: str, checkpoint: str) -> None:
    key_row = update(ledger_keys).where(ledger_keys.c.verifier_key == verifier_key)
    connection.execute(key_row.values(checkpoint=checkpoint))
