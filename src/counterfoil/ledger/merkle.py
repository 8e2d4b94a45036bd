"""The Merkle tree of RFC 9162, section 2.1."""

from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from hashlib import sha256
from typing import NamedTuple

HASH_BYTES = 32

Span = tuple[int, int]  # a half-open range of leaf indexes


class Subtree(NamedTuple):
    """A complete subtree: the 2**level leaves from `start`, which is a multiple of 2**level."""

    level: int
    start: int

    @property
    def end(self) -> int:
        return self.start + (1 << self.level)


def leaf_hash(leaf: bytes) -> bytes:
    return sha256(b"\0" + leaf).digest()


def node_hash(left: bytes, right: bytes) -> bytes:
    return sha256(b"\1" + left + right).digest()


def root_hash(peaks: Sequence[bytes]) -> bytes:
    """Return a tree's root hash, given the hashes of the subtrees that `cover` it."""
    return reduce(lambda right, left: node_hash(left, right), reversed(peaks)) if peaks else sha256().digest()


class Frontier:
    """The state needed to append to a tree: one hash for each set bit of its size."""

    def __init__(self, size: int = 0, peaks: Iterable[bytes] = ()) -> None:
        self.size = size
        self.peaks = list(peaks)

    @property
    def root(self) -> bytes:
        return root_hash(self.peaks)

    def add(self, digest: bytes, level: int = 0) -> list[bytes]:
        """Append the hash of a leaf or a subtree. Return it, followed by the hash of each subtree that it completes."""
        completed, position = [digest], self.size >> level
        while position & 1:
            completed.append(digest := node_hash(self.peaks.pop(), digest))
            position >>= 1
        self.peaks.append(digest)
        self.size += 1 << level
        return completed


def cover(start: int, end: int) -> Iterator[Subtree]:
    """Yield the fewest subtrees that hold exactly these leaves."""
    while start < end:
        level = (end - start).bit_length() - 1
        subtree = Subtree(min(level, (start & -start).bit_length() - 1) if start else level, start)
        yield subtree
        start = subtree.end


def inclusion_path(index: int, size: int) -> list[Span]:
    """Return the spans whose hashes prove a leaf, from the leaf upwards."""
    path, start, end = [], 0, size
    while end - start > 1:
        middle = _middle(start, end)
        path.append((middle, end) if index < middle else (start, middle))
        start, end = (start, middle) if index < middle else (middle, end)
    return path[::-1]


def consistency_path(old_size: int, size: int) -> list[Span]:
    """Return the spans whose hashes prove that a tree only grew, for 0 < old_size <= size."""
    path, start, end = [], 0, size
    while end != old_size:
        middle = _middle(start, end)
        path.append((middle, end) if old_size <= middle else (start, middle))
        start, end = (start, middle) if old_size <= middle else (middle, end)
    return ([*path, (start, end)] if start else path)[::-1]


def proves_inclusion(proof: Sequence[bytes], leaf: bytes, index: int, size: int, root: bytes) -> bool:
    if not 0 <= index < size or len(proof) != len(path := inclusion_path(index, size)):
        return False
    digest = leaf_hash(leaf)
    for (start, _), sibling in zip(path, proof, strict=True):
        digest = node_hash(digest, sibling) if start > index else node_hash(sibling, digest)
    return digest == root


def _middle(start: int, end: int) -> int:
    """Split after the largest power of two that is smaller than the span."""
    return start + (1 << (end - start - 1).bit_length() - 1)
