"""How far the database is behind the journal."""

from contextlib import suppress

from counterfoil.store import segment
from counterfoil.store.journal import Journal, segments_in


def bytes_waiting(journal: Journal) -> int:
    total = 0
    for path in segments_in(journal.folder):
        with suppress(FileNotFoundError):  # it has just been drained
            total += max(path.stat().st_size - len(segment.HEADER), 0)
    return total
