"""Finds which key owns a response, an item or a conversation that a provider stores."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import select

from counterfoil.store.database import Database
from counterfoil.store.rows import in_batches
from counterfoil.store.schema import stored_objects


def find_owners(database: Database, ids: Sequence[str]) -> dict[str, dict[int, str]]:
    """Map each known object id to the keys that own it, and each key's id to the provider."""
    owners: defaultdict[str, dict[int, str]] = defaultdict(dict)
    with database.read() as connection:
        for batch in in_batches(ids):
            for row in connection.execute(select(stored_objects).where(stored_objects.c.object_id.in_(batch))):
                owners[row.object_id][row.key_id] = row.provider
    return owners
