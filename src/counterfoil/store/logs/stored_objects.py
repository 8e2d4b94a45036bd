"""Which key was given which stored response, item or conversation."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import select

from counterfoil.store.database import Database
from counterfoil.store.schema import stored_objects

_IDS_PER_QUERY = 1000


def find_owners(database: Database, ids: Sequence[str]) -> dict[str, dict[int, str]]:
    owners: defaultdict[str, dict[int, str]] = defaultdict(dict)
    with database.read() as connection:
        for first in range(0, len(ids), _IDS_PER_QUERY):
            wanted = stored_objects.c.object_id.in_(ids[first : first + _IDS_PER_QUERY])
            for row in connection.execute(select(stored_objects).where(wanted)):
                owners[row.object_id][row.key_id] = row.provider
    return owners
