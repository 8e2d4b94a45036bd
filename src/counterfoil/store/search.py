"""The index of stored content: FTS5 on SQLite, and a GIN index on PostgreSQL. It holds each piece once."""

from collections.abc import Mapping

from sqlalchemy import (
    CTE,
    ColumnElement,
    Connection,
    Select,
    cast,
    column,
    delete,
    false,
    literal,
    or_,
    select,
    table,
    text,
    union,
)
from sqlalchemy.dialects.postgresql import TSQUERY

from counterfoil.store.database import advance, counter_value, is_sqlite
from counterfoil.store.rows import insert_rows
from counterfoil.store.schema import blob_links, bodies
from counterfoil.store.words import search_terms, words_of_piece

COMMON_PIECES = 1000

_INDEX = table("blob_words", column("rowid"), column("words"))
_COMMANDS = table("blob_words", column("blob_words"), column("rowid"), column("words"))
_MERGED_PAGES = 200


def index(connection: Connection, texts: Mapping[int, bytes]) -> None:
    """Takes the text of each piece by its id. Words hold only letters and digits, so neither database reads syntax."""
    insert_rows(connection, _INDEX, _words(texts))


def unindex(connection: Connection, texts: Mapping[int, bytes]) -> None:
    if is_sqlite(connection):
        insert_rows(connection, _COMMANDS, [("delete", *entry) for entry in _words(texts)])
        advance(connection, "dead_words")
    else:
        connection.execute(delete(_INDEX).where(_INDEX.c.rowid.in_(texts)))


def purge_step(connection: Connection, since: int | None) -> int | None:
    """SQLite keeps a deleted word until its index is merged. Call with each result until that is None."""
    dead = counter_value(connection, "dead_words")
    if not dead:
        return None
    changes = text("SELECT total_changes()")
    before = connection.scalar(changes)
    # A negative count starts a merge of everything, and a positive one goes on with it.
    pages = _MERGED_PAGES if since else -_MERGED_PAGES
    connection.execute(text("INSERT INTO blob_words (blob_words, rank) VALUES ('merge', :pages)"), {"pages": pages})
    if connection.scalar(changes) - before > 1:
        return since or dead
    advance(connection, "dead_words", by=-min(since or dead, dead))
    return None


def calls_holding(connection: Connection, wanted: str, among_ids: tuple[int, int] | None = None) -> Select[int]:
    """The ids of calls with a piece that has all these words. The last may be the start of a word."""
    holders = select(_holders(connection, wanted).c.id)
    sides = (bodies.c.request_blob, bodies.c.response_blob)
    if among_ids:
        # The sum has the database go through these few calls, and not through every holder.
        holds = or_(*((side + 0).in_(holders) for side in sides))
        return select(bodies.c.id).where(bodies.c.id.between(*among_ids), holds)
    return select(union(*(select(bodies.c.id).where(side.in_(holders)) for side in sides)).subquery())


def is_common(connection: Connection, wanted: str) -> bool:
    return connection.scalar(select(_holders(connection, wanted)).offset(COMMON_PIECES).limit(1)) is not None


def _holders(connection: Connection, wanted: str) -> CTE:
    """The pieces that have the words, and all that those are part of."""
    matches: ColumnElement[bool]
    if not (terms := search_terms(wanted)):
        matches = false()
    elif is_sqlite(connection):
        matches = column("blob_words").op("MATCH")(" ".join(f'"{word}"{"*" * is_start}' for word, is_start in terms))
    else:
        query = " & ".join(f"'{word}'{':*' * is_start}" for word, is_start in terms)
        matches = _INDEX.c.words.op("@@")(cast(literal(query), TSQUERY))
    holders = select(_INDEX.c.rowid.label("id")).where(matches).cte(recursive=True)
    return holders.union(select(blob_links.c.parent_id).join(holders, blob_links.c.child_id == holders.c.id))


def _words(texts: Mapping[int, bytes]) -> list[tuple[int, str]]:
    return [(blob_id, words) for blob_id in sorted(texts) if (words := words_of_piece(texts[blob_id]))]
