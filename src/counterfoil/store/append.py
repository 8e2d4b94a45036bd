"""The one way that records enter the database."""

import socket
from collections import Counter
from collections.abc import Sequence

import msgspec
from sqlalchemy import Connection

from counterfoil.clock import DAY_US
from counterfoil.records.record import Record
from counterfoil.store.audit_chain import content_hash
from counterfoil.store.content import add_content
from counterfoil.store.database import advance, lock_records
from counterfoil.store.details import DetailsCodec
from counterfoil.store.kinds import Kind, add_kinds
from counterfoil.store.parts import SEQUENCE, row_part, usage_part
from counterfoil.store.record_rows import details_of, log_row, usage_row
from counterfoil.store.rows import Row, add_to_rows, fetch_among, insert_rows
from counterfoil.store.schema import log_counts, request_logs, stored_objects, usage_records
from counterfoil.store.spend import add_spend
from counterfoil.store.totals import add_totals
from counterfoil.store.tree import Head, add_leaves

_UNCHAINED = (None, None, None)


def append(connection: Connection, records: Sequence[Record]) -> range:
    """Writes the records that are not there yet, and gives their ids. Ids are given in the order of commit."""
    last_id = lock_records(connection)
    unwritten = {record.request_id: record for record in records}
    for (written,) in fetch_among(connection, "SELECT request_id FROM usage_records WHERE request_id IN", [*unwritten]):
        del unwritten[written]
    new = list(unwritten.values())
    numbers = range(last_id + 1, last_id + 1 + len(new))
    if not new:
        return numbers
    advance(connection, "records", by=len(new))

    kinds = list(map(Kind.of, new))
    id_of = add_kinds(connection, kinds)
    kind_ids = [id_of[kind] for kind in kinds]
    usage_rows = list(map(usage_row, numbers, new, kinds, kind_ids))
    _write_rows(connection, numbers, new, usage_rows, kind_ids)
    per_day = Counter(zip((record.timestamp_us // DAY_US * DAY_US for record in new), kind_ids, strict=True))
    add_to_rows(connection, log_counts, [(*place, calls) for place, calls in per_day.items()])
    insert_rows(
        connection,
        stored_objects,
        [(object_id, record.caller.key_id, record.provider) for record in new for object_id in record.stored_ids],
        ending="ON CONFLICT DO NOTHING",
    )
    add_spend(connection, new)
    add_totals(connection, zip(new, kinds, strict=True), id_of)
    return numbers


def _write_rows(
    connection: Connection, numbers: range, records: list[Record], usage_rows: list[Row], kind_ids: list[int]
) -> None:
    head, host = Head.read(connection), socket.gethostname()
    details = [details_of(record, host) for record in records]
    texts = list(map(msgspec.json.encode, details))
    log_rows = list(map(log_row, numbers, records, kind_ids, DetailsCodec().pack_all(texts)))
    for place, record in enumerate(records):
        if record.log_type == "audit":
            log_rows[place] += head.link(content_hash(usage_rows[place], log_rows[place], details[place]))
        else:
            log_rows[place] += _UNCHAINED
    insert_rows(connection, usage_records, usage_rows)
    insert_rows(connection, request_logs, log_rows)
    contents = add_content(connection, zip(numbers, records, strict=True))
    parts = zip(map(usage_part, usage_rows), map(row_part, log_rows, texts), map(contents.get, numbers), strict=True)
    add_leaves(connection, head, zip(records, parts, (row[SEQUENCE] for row in log_rows), strict=True))
