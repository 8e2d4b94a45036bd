"""Verifies a ledger from its first leaf to its last, in constant memory, and stops at the first fault."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from counterfoil.core.clock import iso
from counterfoil.ledger.checkpoint import Checkpoint, VerifierKey
from counterfoil.ledger.errors import Tampered, Unverifiable
from counterfoil.ledger.leaf import (
    PART_LABELS,
    PART_NAMES,
    DeclaredPurge,
    Entry,
    Leaf,
    PartName,
    Purges,
    is_purge,
    part_digest,
)
from counterfoil.ledger.merkle import Frontier, leaf_hash
from counterfoil.ledger.purge_counts import PurgeCounter

_REQUEST_ID = re.compile(rb'"request_id":"([^"\\]{1,80})"')


@dataclass(frozen=True)
class TrustAnchors:
    """A verifier key and a saved checkpoint that the user got independently of the data being verified."""

    key: VerifierKey | None = None
    kept: Checkpoint | None = None

    def __post_init__(self) -> None:
        if self.key and self.kept and self.kept.origin != self.key.name:
            raise Unverifiable("The saved checkpoint and the given key belong to different ledgers.")

    @property
    def signed_size(self) -> int:
        """The saved checkpoint's size if the key signed it, or else 0, as for one from before a key rotation."""
        return self.kept.size if self.key and self.kept and self.kept.is_signed_by(self.key) else 0

    def caveats(self, size: int) -> Iterable[str]:
        if self.kept is None:
            yield "That there was no rollback, or rewrite of the whole. That takes a saved checkpoint (--checkpoint)."
        elif self.kept.size < size:
            yield f"That entries from {self.kept.size:,} on were not rewritten. The saved checkpoint ends there."
        if self.key and self.kept and not self.signed_size:
            yield "Who signed the saved checkpoint. It was not the given key."
        if self.key is None:
            yield "Who signed it. That takes the verifier key (--key)."


@dataclass
class Report:
    """The result of a successful verification: what it established, and what it could not."""

    size: int
    records: int  # the entries that were verified with their parts
    purges: list[DeclaredPurge] | None  # None where nothing can be purged
    established: list[str] = field(default_factory=list)
    not_established: list[str] = field(default_factory=list)
    clock_steps: list[int] = field(default_factory=list)  # the entries that are dated before the one that they follow


class LedgerVerifier:
    """Rebuilds the tree from entries in order, and checks them against their leaves, the purges and the checkpoints."""

    def __init__(self, purges: Purges, checkpoints: Iterable[Checkpoint], trust: TrustAnchors) -> None:
        self.tree = Frontier()
        self._purges = purges
        self._trust = trust
        self._unseen_purges = set(purges.by_position)
        known = [*checkpoints, *filter(None, [trust.kept])]
        self._pending_checkpoints = sorted(known, key=lambda each: each.size, reverse=True)
        self._gone = PurgeCounter(purges)
        self._clock_steps: dict[int, tuple[int, int]] = {}  # by position: the time before, and the time after
        self._last_position = -1
        self.logged_us = self._records = 0
        self._pass_checkpoints()

    def next_leaf(self, entry: Entry) -> Leaf:
        if entry.position != self.tree.size:
            raise Tampered(f"Entry {self.tree.size} is missing.")
        if (leaf := Leaf.decode(entry.leaf)) is None:
            raise entry_error(entry, "its leaf is damaged")
        return leaf

    def add(self, entry: Entry, leaf: Leaf, required: Sequence[PartName] = PART_NAMES) -> list[bytes]:
        """Verify the next entry and append it. Return the hashes of the subtrees that it completes."""
        self.check_parts(entry, leaf, required)
        if leaf.logged_us < self.logged_us and entry.position == self._last_position + 1:
            self._clock_steps[entry.position] = self.logged_us, leaf.logged_us
        self.logged_us, self._last_position = leaf.logged_us, entry.position
        self._records += bool(required)
        if entry.position in self._unseen_purges:
            self._unseen_purges.remove(entry.position)
            if sha256(self._purges.by_position[entry.position].row).digest() != leaf.row:
                raise entry_error(entry, "its purge was changed")
        elif leaf.log_type == "audit" and entry.row and is_purge(entry.row):
            raise entry_error(entry, "it is a purge, and is left out of the list of purges")
        completed = self.tree.add(leaf_hash(entry.leaf))
        self._pass_checkpoints()
        return completed

    def check_parts(self, entry: Entry, leaf: Leaf, required: Sequence[PartName] = PART_NAMES) -> None:
        """Raise `Tampered` if a part was changed, or if a required one is gone without a purge."""
        found = part_digest(entry.usage), part_digest(entry.row), part_digest(entry.content)
        if found == (leaf.usage, leaf.row, leaf.content):
            return
        gone = []
        for name, digest in zip(PART_NAMES, found, strict=True):
            if digest == getattr(leaf, name):
                continue
            if getattr(entry, name) is not None:
                raise entry_error(entry, f"its {PART_LABELS[name]} was changed")
            if name in required:
                if not self._purges.cover(entry.position, leaf, name):
                    raise entry_error(entry, f"its {PART_LABELS[name]} is gone, and no purge accounts for that")
                gone.append(name)
        if gone:
            self._gone.add(entry.position, leaf, gone[0])

    def skip(self, level: int, digest: bytes) -> None:
        """Append a subtree of which only the hash is given."""
        if self.tree.size % (1 << level):
            raise Tampered(f"The proof is broken at entry {self.tree.size}.")
        self.tree.add(digest, level)
        self._pass_checkpoints()

    def finish(self) -> Report:
        size, kept = self.tree.size, self._trust.kept
        if self._pending_checkpoints:
            missed = self._pending_checkpoints[-1]
            raise Tampered(f"It ends after {size:,} entries, and {self._name(missed)} has {missed.size:,}.")
        if self._unseen_purges:
            raise Tampered(f"A purge is claimed for entry {min(self._unseen_purges)}, which is not there.")
        self._gone.check()
        purges = [each for each in self._purges.by_position.values() if each.purge.reason != "upgrade"]
        report = Report(size, self._records, purges, clock_steps=list(self._clock_steps))
        if kept:
            report.established.append(f"The first {kept.size:,} entries are those of the saved checkpoint.")
        report.not_established += self._trust.caveats(size)
        report.not_established += (
            f"When the entries around entry {position} were written, and so which period they belong to. "
            f"The server's clock went back there, from {shown_time(before_us)} to {shown_time(after_us)}."
            for position, (before_us, after_us) in self._clock_steps.items()
        )
        return report

    def _pass_checkpoints(self) -> None:
        while self._pending_checkpoints and self._pending_checkpoints[-1].size <= self.tree.size:
            checkpoint = self._pending_checkpoints.pop()
            if checkpoint.size < self.tree.size:
                raise Unverifiable(
                    f"It holds no proof for a checkpoint of size {checkpoint.size:,}. "
                    "Ask for a bundle that is exported with that --checkpoint."
                )
            if checkpoint.root != self.tree.root:
                raise Tampered(f"The first {checkpoint.size:,} entries are not those of {self._name(checkpoint)}.")

    def _name(self, checkpoint: Checkpoint) -> str:
        return "the saved checkpoint" if checkpoint is self._trust.kept else "its own checkpoint"


def signed_checkpoint(verifier_key: str, note: str, trust: TrustAnchors) -> Checkpoint:
    try:
        checkpoint, key = Checkpoint.parse(note), VerifierKey.parse(verifier_key)
    except Unverifiable:
        raise Tampered("Its checkpoint or its key is damaged.") from None
    if not checkpoint.is_signed_by(key):
        raise Tampered("Its checkpoint is not signed by its own key.")
    if trust.key and not checkpoint.is_signed_by(trust.key):
        message = f"Its checkpoint is not signed by the given key. If that was rotated, confirm the new one: {key}"
        raise Tampered(message)
    return checkpoint


def shown_time(moment_us: int) -> str:
    """Format a stored time, which tampering may have put beyond any date."""
    try:
        return iso(moment_us) or ""
    except OverflowError:
        return str(moment_us)


def entry_error(entry: Entry, problem: str) -> Tampered:
    found = _REQUEST_ID.search(entry.usage or b"")
    name = f" (request {found[1].decode(errors='replace')})" if found else ""
    return Tampered(f"Entry {entry.position}{name}: {problem}.")
