"""Keeps which key owns each response, item or conversation that a provider stores, and how large it is."""

from collections import defaultdict
from collections.abc import Sequence

from sqlalchemy import select

from counterfoil.records.record import Owner, Record, StoredObject, trial_name
from counterfoil.store.database import Connection, Database
from counterfoil.store.rows import in_batches, insert_rows
from counterfoil.store.schema import stored_objects

# A background response is stored before its tokens are known.
_FILL_IN_TOKENS = (
    "ON CONFLICT (object_id, key_id) DO UPDATE SET input_tokens = excluded.input_tokens, "
    "output_tokens = excluded.output_tokens WHERE excluded.input_tokens IS NOT NULL"
)


def add_stored_objects(connection: Connection, records: Sequence[Record]) -> None:
    rows = [
        (
            object_id,
            record.caller.key_id,
            record.provider,
            *(record.stored_tokens or (None, None)),
            trial_name(record.caller, record.labels),
        )
        for record in records
        for object_id in record.stored_ids
    ]
    insert_rows(connection, stored_objects, rows, ending=_FILL_IN_TOKENS)


def find_owners(database: Database, ids: Sequence[str]) -> dict[str, dict[Owner, StoredObject]]:
    """Map each known object id to its owners, and each owner to what is known of the object."""
    owners: defaultdict[str, dict[Owner, StoredObject]] = defaultdict(dict)
    with database.read() as connection:
        for batch in in_batches(ids):
            for row in connection.execute(select(stored_objects).where(stored_objects.c.object_id.in_(batch))):
                tokens = None if row.input_tokens is None else (row.input_tokens, row.output_tokens)
                for owner in (row.key_id, None), (row.key_id, row.trial):
                    owners[row.object_id][owner] = StoredObject(row.provider, tokens)
    return owners
