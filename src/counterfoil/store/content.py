"""Which content each call has, or why it has none."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal, NamedTuple

from sqlalchemy import Connection, delete, select, update

from counterfoil.records.pieces import Piece
from counterfoil.records.record import Record
from counterfoil.store import blobs
from counterfoil.store.rows import Row, insert_rows
from counterfoil.store.schema import bodies

Absence = Literal["bodies_disabled", "sampled_out", "erased", "expired"]


class Content(NamedTuple):
    """Two JSON texts."""

    request: bytes
    response: bytes


def add_content(connection: Connection, numbered: Sequence[tuple[int, Record]]) -> None:
    roots: defaultdict[int, list[Piece]] = defaultdict(list)
    for _, record in numbered:
        if record.bodies:
            roots[record.caller.workspace_id] += record.bodies.pieces
    ids = {workspace_id: blobs.store(connection, workspace_id, pieces) for workspace_id, pieces in roots.items()}
    rows: list[Row] = []
    for number, record in numbered:
        if kept := record.bodies:
            sides = [side and ids[record.caller.workspace_id][side.digest] for side in (kept.request, kept.response)]
            rows.append((number, record.timestamp_us, *sides, "sampled_out" if kept.sampled_out else None))
    insert_rows(connection, bodies, rows)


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


def drop_content(connection: Connection, call_ids: Sequence[int], reason: Absence | None) -> set[int]:
    """With no reason, the call's row is going too. Gives the pieces that other calls still use."""
    chosen = bodies.c.id.in_(call_ids)
    sides = connection.execute(select(bodies.c.request_blob, bodies.c.response_blob).where(chosen)).all()
    emptied = update(bodies).values(request_blob=None, response_blob=None, absence=reason)
    connection.execute((emptied if reason else delete(bodies)).where(chosen))
    return blobs.release(connection, {side for pair in sides for side in pair if side})
