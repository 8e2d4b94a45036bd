"""Which content each call has, or why it has none."""

import secrets
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple

from sqlalchemy import Connection, delete, select, update

from counterfoil.records.pieces import Piece
from counterfoil.records.record import Record
from counterfoil.records.trees import Trees
from counterfoil.store import blobs
from counterfoil.store.codec import Damaged
from counterfoil.store.parts import content_part
from counterfoil.store.rows import Row, fetch, insert_rows
from counterfoil.store.schema import bodies

Absence = Literal["bodies_disabled", "sampled_out", "erased", "expired"]

_SALT_BYTES = 16
_LATER_ERASURES = "SELECT before_us, request_id, run_id, member_id FROM erasures WHERE before_us > ?"


class Content(NamedTuple):
    """Two JSON texts."""

    request: bytes
    response: bytes


class Roots(NamedTuple):
    """The ids of two pieces."""

    request: int | None
    response: int | None


def add_content(connection: Connection, numbered: Iterable[tuple[int, Record]]) -> dict[int, bytes]:
    """Gives the content part of each call that has one."""
    if not (calls := [(number, record, record.bodies) for number, record in numbered if record.bodies]):
        return {}
    # An erasure also covers the calls that were still open, or in a journal.
    earliest = min(record.timestamp_us for _, record, _ in calls)
    later_erasures = fetch(connection, _LATER_ERASURES, earliest)
    absences: dict[int, Absence] = {}
    roots: defaultdict[int, list[Piece]] = defaultdict(list)
    for number, record, kept in calls:
        if kept.sampled_out:
            absences[number] = "sampled_out"
        elif later_erasures and any(_covers(record, *erasure) for erasure in later_erasures):
            absences[number] = "erased"
        else:
            roots[record.caller.workspace_id] += kept.pieces
    ids = {workspace_id: blobs.store(connection, workspace_id, pieces) for workspace_id, pieces in roots.items()}
    rows: list[Row] = []
    parts = {}
    salts = secrets.token_bytes(_SALT_BYTES * len(calls))
    for place, (number, record, kept) in enumerate(calls):
        sides = (None, None) if number in absences else (kept.request, kept.response)
        blob_ids = [side and ids[record.caller.workspace_id][side.digest] for side in sides]
        salt = salts[place * _SALT_BYTES : (place + 1) * _SALT_BYTES] if any(sides) else None
        rows.append((number, record.timestamp_us, *blob_ids, absences.get(number), salt))
        request, response = (side.digest if side else None for side in sides)
        parts[number] = content_part(salt, request, response, absences.get(number))
    insert_rows(connection, bodies, rows)
    return parts


def _covers(record: Record, before_us: int, request_id: str | None, run_id: str | None, member_id: int | None) -> bool:
    return record.timestamp_us < before_us and (
        (request_id is not None and request_id in (record.request_id, record.parent_request_id))
        or (run_id is not None and run_id in (record.labels.correlation_id, record.labels.session_id))
        or (member_id is not None and member_id == record.caller.member_id)
    )


def read_content(connection: Connection, call_id: int) -> Content | Absence:
    row = connection.execute(select(bodies).where(bodies.c.id == call_id)).first()
    if row is None:
        return "bodies_disabled"
    if row.absence:
        absence: Absence = row.absence
        return absence
    request, response = (
        blobs.read(connection, side) if side else b"null" for side in (row.request_blob, row.response_blob)
    )
    return "erased" if request is None or response is None else Content(request, response)


def load_content(connection: Connection, trees: Trees, call_ids: Sequence[int]) -> dict[int, Roots | Absence]:
    """Of many calls, with each piece read once. The connection must be a snapshot."""
    found: dict[int, Roots | Absence] = dict.fromkeys(call_ids, "bodies_disabled")
    rows = connection.execute(select(bodies).where(bodies.c.id.in_(call_ids))).all()
    sides = [side for row in rows for side in (row.request_blob, row.response_blob) if side]
    if not blobs.load(connection, trees, sides):
        raise Damaged("A piece of a stored body is missing.")
    return found | {row.id: row.absence or Roots(row.request_blob, row.response_blob) for row in rows}


def drop_content(connection: Connection, call_ids: Sequence[int], reason: Absence | None) -> set[int]:
    """With no reason, the call's row is going too. Gives the pieces that other calls still use."""
    chosen = bodies.c.id.in_(call_ids)
    sides = connection.execute(select(bodies.c.request_blob, bodies.c.response_blob).where(chosen)).all()
    emptied = update(bodies).values(request_blob=None, response_blob=None, salt=None, absence=reason)
    connection.execute((emptied if reason else delete(bodies)).where(chosen))
    return blobs.release(connection, {side for pair in sides for side in pair if side})
