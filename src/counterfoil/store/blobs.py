"""Pieces of content, each stored once for its workspace. Whoever adds or releases any holds the lock on the records."""

from collections.abc import Collection, Iterable, Sequence

from sqlalchemy import Connection, delete, exists, select, tuple_

from counterfoil.records.pieces import Piece
from counterfoil.records.trees import Trees
from counterfoil.store import search
from counterfoil.store.codec import Codec
from counterfoil.store.database import advance
from counterfoil.store.rows import fetch_among, in_lots, insert_rows
from counterfoil.store.schema import blob_links, blobs, bodies

_KNOWN = "SELECT digest, id FROM blobs WHERE workspace_id = ? AND digest IN"


def store(connection: Connection, workspace_id: int, roots: Iterable[Piece]) -> dict[bytes, int]:
    """Gives ids by digest. What lies under a piece that is stored already is not looked at."""
    ids: dict[bytes, int] = {}
    new: dict[bytes, Piece] = {}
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
    trees = Trees()
    return trees.whole(root_id) if load(connection, trees, [root_id]) else None


def load(connection: Connection, trees: Trees, root_ids: Iterable[int]) -> bool:
    """Adds the pieces that `trees` lacks. False if one is being deleted."""
    level = set(root_ids)
    while level := {blob_id for blob_id in level if blob_id not in trees.pieces}:
        found = texts_of(connection, level)
        if len(found) < len(level):
            return False
        trees.pieces |= found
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
        for lot in in_lots(level, 500):
            unused = texts_of(
                connection, connection.scalars(select(blobs.c.id).where(blobs.c.id.in_(lot), *is_unused)).all()
            )
            if unused:
                kept -= unused.keys()
                below |= _delete(connection, unused)
        level = below
    return kept


def still_stored(connection: Connection, ids: Iterable[int]) -> int:
    return sum(len(connection.scalars(select(blobs.c.id).where(blobs.c.id.in_(lot))).all()) for lot in in_lots(ids))


def _insert(connection: Connection, workspace_id: int, pieces: Sequence[Piece], ids: dict[bytes, int]) -> None:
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
    for lot in in_lots(links, 500):
        # SQLite would scan the table for the pairs alone.
        among = blob_links.c.child_id.in_({child for child, _ in lot}), tuple_(*blob_links.c).in_(lot)
        connection.execute(delete(blob_links).where(*among))
    return {child for child, _ in links}


def texts_of(connection: Connection, ids: Collection[int]) -> dict[int, tuple[bytes, list[int]]]:
    """Each with the ids of its children."""
    if not ids:
        return {}
    unpack = Codec().unpack
    return {
        blob_id: (unpack(data), [int(child) for child in children.split()])
        for lot in in_lots(ids)
        for blob_id, data, children in connection.execute(
            select(blobs.c.id, blobs.c.data, blobs.c.children).where(blobs.c.id.in_(lot))
        )
    }
