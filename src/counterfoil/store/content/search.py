"""The words of a piece of content, and of a search. Both databases index the same ones.

SQLite's index forgets a piece only when given its words again, so a change here needs a migration that rebuilds it.

The index of stored content: FTS5 on SQLite, and a GIN index on PostgreSQL. It holds each piece once.
"""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise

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
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import STRING, BadJson

MAX_WORD = 32  # characters. The rest of a longer one is ignored
MAX_WORDS = 100_000  # different ones in a piece
_MAX_BYTES = 900_000  # PostgreSQL takes 1 MB of them

_WINDOW = 32 << 10  # other threads get the processor between windows
_STRING_OR_NAME = re.compile(rb"(" + STRING + rb")(?!\s*:)|" + STRING)
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, Japanese, Chinese and Korean
_WORD = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")
_SHORTEST_FILE = 200
_BASE64 = re.compile(rf"[A-Za-z0-9+/=_-]{{{_SHORTEST_FILE},}}")
_ASCII_WORDS = bytes(ord(chr(code).lower()) if code < 128 and chr(code).isalnum() else 32 for code in range(256))


def blob_words(text: bytes) -> str:
    """The different words in its strings, with spaces between. Names of fields and inline files have none."""
    words: dict[str, None] = {}
    for string in _strings(text):
        start = 0
        while start < len(string) and len(words) < MAX_WORDS:
            end = max(string.find(" ", start + _WINDOW, start + 2 * _WINDOW), start + _WINDOW)
            words |= dict.fromkeys(tokenize(_worth_reading(string[start:end])))
            start = end
    return " ".join(words).encode()[:_MAX_BYTES].decode(errors="ignore")


def tokenize(text: str) -> list[str]:
    """A script without spaces gives each character with the next."""
    if text.isascii():
        words = text.encode().translate(_ASCII_WORDS).decode().split()
    else:
        words = []
        for unspaced, word in _WORD.findall(unicodedata.normalize("NFKC", text).casefold()):
            words += [word] if word else [unspaced[place : place + 2] for place in range(len(unspaced))]
    return [word[:MAX_WORD] for word in words] if max(map(len, words), default=0) > MAX_WORD else words


def search_terms(text: str) -> list[tuple[str, bool]]:
    """Each with whether it may be only the start of a word."""
    # The lone last character of a run is indexed only where a run ends, and the pair before it has it already.
    words = tokenize(text)
    terms = [word for before, word in pairwise(["", *words]) if not (_is_unspaced(word) and before[1:] == word)]
    return [(term, place == len(terms) or _is_unspaced(term)) for place, term in enumerate(terms, 1)]


def _worth_reading(text: str) -> str:
    """Without repeats and inline files."""
    stretches = dict.fromkeys(text.split())
    return " ".join([each if len(each) < _SHORTEST_FILE else _BASE64.sub(" ", each) for each in stretches])


def _is_unspaced(word: str) -> bool:
    return bool(re.fullmatch(f"[{_UNSPACED}]", word))


def _strings(text: bytes, nesting: int = 0) -> Iterator[str]:
    if b'"' not in text or jsontext.is_inline_file(text):
        return
    quoted = [text] if text.startswith(b'"') else filter(None, _STRING_OR_NAME.findall(text))
    plain = []
    for string in jsontext.loads(b"[" + b",".join(quoted) + b"]"):
        if nesting < 2 and "\\" in string and string.startswith(("{", "[")):
            # Such as a tool's arguments, where "\nword" is a word.
            with suppress(BadJson):
                yield from _strings(jsontext.strict(string.encode(errors="replace")), nesting + 1)
                continue
        plain.append(string)
    yield " ".join(plain)


COMMON_BLOBS = 1000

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


def calls_containing(connection: Connection, wanted: str, among_ids: tuple[int, int] | None = None) -> Select[int]:
    """The ids of calls with a piece that has all these words. The last may be the start of a word."""
    holders = select(_holders(connection, wanted).c.id)
    sides = (bodies.c.request_blob, bodies.c.response_blob)
    if among_ids:
        # The sum has the database go through these few calls, and not through every holder.
        holds = or_(*((side + 0).in_(holders) for side in sides))
        return select(bodies.c.id).where(bodies.c.id.between(*among_ids), holds)
    return select(union(*(select(bodies.c.id).where(side.in_(holders)) for side in sides)).subquery())


def is_common(connection: Connection, wanted: str) -> bool:
    return connection.scalar(select(_holders(connection, wanted)).offset(COMMON_BLOBS).limit(1)) is not None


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
    return [(blob_id, words) for blob_id in sorted(texts) if (words := blob_words(texts[blob_id]))]
