"""Calls that agree in who made them, what they asked for and how they ended are of one kind.

A million calls have some hundred kinds, so filters and totals are worked out over kinds and not over calls.
"""

import hashlib
from collections.abc import Sequence

from sqlalchemy import Connection

from counterfoil.records.record import Record
from counterfoil.store.rows import Row, insert_rows
from counterfoil.store.schema import call_kinds
from counterfoil.wire import jsontext


def add_kinds(connection: Connection, records: Sequence[Record]) -> list[int]:
    """Gives the id of each record's kind. It is a hash of the kind, and so needs no lookup."""
    kinds = [_kind(record) for record in records]
    ids = {kind: int.from_bytes(hashlib.sha256(jsontext.dumps(kind)).digest()[:8]) >> 1 for kind in set(kinds)}
    insert_rows(connection, call_kinds, [(ids[kind], *kind) for kind in ids], ending="ON CONFLICT DO NOTHING")
    return [ids[kind] for kind in kinds]


def tags_of(record: Record) -> str | None:
    return jsontext.dumps(record.caller.tags).decode() if record.caller.tags else None


def _kind(record: Record) -> Row:
    caller = record.caller
    # Other paths hold ids, or whatever a stranger wrote.
    has_fixed_path = record.method == "POST" and record.model is not None
    return (
        record.log_type,
        caller.workspace_id,
        caller.member_id,
        caller.key_id or None,
        caller.member_name,
        caller.key_name,
        tags_of(record),
        record.endpoint if has_fixed_path else None,
        record.model,
        record.provider,
        record.status_code,
        record.outcome,
        record.cost.source,
    )
