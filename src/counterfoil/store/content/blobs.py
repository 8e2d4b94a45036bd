"""Pieces of content, each stored once for its workspace. Whoever adds or releases any holds the lock on the records.

Which content each call has, or why it has none.
"""

import secrets
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple

from sqlalchemy import Connection, delete, exists, select, tuple_, update

from counterfoil.records.blobs import Blob, BodyReader
from counterfoil.records.record import Record
from counterfoil.store.codec import Codec, CorruptValue
from counterfoil.store.content import search
from counterfoil.store.database import advance
from counterfoil.store.ledger.entries import content_part
from counterfoil.store.rows import Row, fetch, fetch_among, in_batches, insert_rows
from counterfoil.store.schema import blob_links, blobs, bodies

_KNOWN = "SELECT digest, id FROM blobs WHERE workspace_id = ? AND digest IN"


def store(connection: Connection, workspace_id: int, roots: Iterable[Blob]) -> dict[bytes, int]:
    """Gives ids by digest. What lies under a piece that is stored already is not looked at."""
    ids: dict[bytes, int] = {}
    new: dict[bytes, Blob] = {}
    level = {piece.digest: piece for piece in roots}
    while level:
        ids.update(fetch_among(connection, _KNOWN, level, workspace_id))
        missing = [piece for digest, piece in level.items() if digest not in ids]
        new |= {piece.digest: piece for piece in missing}
        level = {
            child.digest: child
            for piece in missing
            for child in piece.children
            if child.digest not in ids and child.digest not in new
        }
    if new:
        ids |= {
            digest: number for number, digest in enumerate(new, advance(connection, "blobs", len(new)) - len(new) + 1)
        }
        _insert(connection, workspace_id, list(new.values()), ids)
    return ids


def read(connection: Connection, root_id: int) -> bytes | None:
    """None if it is being deleted."""
    trees = BodyReader()
    return trees.assemble(root_id) if load(connection, trees, [root_id]) else None


def load(connection: Connection, trees: BodyReader, root_ids: Iterable[int]) -> bool:
    """Adds the pieces that `trees` lacks. False if one is being deleted."""
    level = set(root_ids)
    while level := {blob_id for blob_id in level if blob_id not in trees.blobs}:
        found = read_blobs(connection, level)
        if len(found) < len(level):
            return False
        trees.blobs |= found
        level = {child for _, children in found.values() for child in children}
    return True


def release(connection: Connection, root_ids: Iterable[int]) -> set[int]:
    """Deletes those that nothing uses any longer, and so on downwards. Gives the ones at which that stopped."""
    users = (blob_links.c.child_id, bodies.c.request_blob, bodies.c.response_blob)
    is_unused = [~exists().where(user == blobs.c.id) for user in users]
    kept, level = set(), set(root_ids)
    while level:
        kept |= level
        below = set()
        for lot in in_batches(level, 500):
            unused = read_blobs(
                connection, connection.scalars(select(blobs.c.id).where(blobs.c.id.in_(lot), *is_unused)).all()
            )
            if unused:
                kept -= unused.keys()
                below |= _delete(connection, unused)
        level = below
    return kept


def still_stored(connection: Connection, ids: Iterable[int]) -> int:
    return sum(len(connection.scalars(select(blobs.c.id).where(blobs.c.id.in_(lot))).all()) for lot in in_batches(ids))


def _insert(connection: Connection, workspace_id: int, pieces: Sequence[Blob], ids: dict[bytes, int]) -> None:
    packed = Codec().pack_all([piece.text for piece in pieces])
    rows, links = [], set()
    for place, piece in enumerate(pieces):
        blob_id, children = ids[piece.digest], [ids[child.digest] for child in piece.children]
        rows.append((blob_id, workspace_id, piece.digest, " ".join(map(str, children)), packed[place]))
        links |= {(child, blob_id) for child in children}
    insert_rows(connection, blobs, rows)
    insert_rows(connection, blob_links, sorted(links))
    search.index(connection, {ids[piece.digest]: piece.text for piece in pieces})


def _delete(connection: Connection, unused: dict[int, tuple[bytes, list[int]]]) -> set[int]:
    """Gives their children."""
    links = {(child, blob_id) for blob_id, (_, children) in unused.items() for child in children}
    search.unindex(connection, {blob_id: text for blob_id, (text, _) in unused.items()})
    connection.execute(delete(blobs).where(blobs.c.id.in_(unused)))
    for lot in in_batches(links, 500):
        # SQLite would scan the table for the pairs alone.
        among = blob_links.c.child_id.in_({child for child, _ in lot}), tuple_(*blob_links.c).in_(lot)
        connection.execute(delete(blob_links).where(*among))
    return {child for child, _ in links}


def read_blobs(connection: Connection, ids: Collection[int]) -> dict[int, tuple[bytes, list[int]]]:
    """Each with the ids of its children."""
    if not ids:
        return {}
    unpack = Codec().unpack
    return {
        blob_id: (unpack(data), [int(child) for child in children.split()])
        for lot in in_batches(ids)
        for blob_id, data, children in connection.execute(
            select(blobs.c.id, blobs.c.data, blobs.c.children).where(blobs.c.id.in_(lot))
        )
    }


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
    roots: defaultdict[int, list[Blob]] = defaultdict(list)
    for number, record, kept in calls:
        if kept.sampled_out:
            absences[number] = "sampled_out"
        elif later_erasures and any(_covers(record, *erasure) for erasure in later_erasures):
            absences[number] = "erased"
        else:
            roots[record.caller.workspace_id] += kept.blobs
    ids = {workspace_id: store(connection, workspace_id, pieces) for workspace_id, pieces in roots.items()}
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
    request, response = (read(connection, side) if side else b"null" for side in (row.request_blob, row.response_blob))
    return "erased" if request is None or response is None else Content(request, response)


def load_content(connection: Connection, trees: BodyReader, call_ids: Sequence[int]) -> dict[int, Roots | Absence]:
    """Of many calls, with each piece read once. The connection must be a snapshot."""
    found: dict[int, Roots | Absence] = dict.fromkeys(call_ids, "bodies_disabled")
    rows = connection.execute(select(bodies).where(bodies.c.id.in_(call_ids))).all()
    sides = [side for row in rows for side in (row.request_blob, row.response_blob) if side]
    if not load(connection, trees, sides):
        raise CorruptValue("A piece of a stored body is missing.")
    return found | {row.id: row.absence or Roots(row.request_blob, row.response_blob) for row in rows}


def drop_content(connection: Connection, call_ids: Sequence[int], reason: Absence | None) -> set[int]:
    """With no reason, the call's row is going too. Gives the pieces that other calls still use."""
    chosen = bodies.c.id.in_(call_ids)
    sides = connection.execute(select(bodies.c.request_blob, bodies.c.response_blob).where(chosen)).all()
    emptied = update(bodies).values(request_blob=None, response_blob=None, salt=None, absence=reason)
    connection.execute((emptied if reason else delete(bodies)).where(chosen))
    return release(connection, {side for pair in sides for side in pair if side})
