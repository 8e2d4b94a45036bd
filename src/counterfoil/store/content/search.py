"""The full-text index of stored bodies: FTS5 on SQLite, and a GIN index on PostgreSQL. Each blob is indexed once.

Both databases index the same words. SQLite removes a blob from its index only when given the same words again, so a
change to the tokenizer needs a migration that rebuilds the index.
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

from counterfoil.store.database import advance, counter_value, is_sqlite
from counterfoil.store.rows import insert_rows
from counterfoil.store.schema import blob_links, bodies
from counterfoil.wire import jsontext
from counterfoil.wire.jsontext import STRING, BadJson

MAX_WORD = 32  # characters. The rest of a longer one is ignored
MAX_WORDS = 100_000  # distinct words in a blob
_MAX_BYTES = 900_000  # PostgreSQL takes 1 MB of them

_WINDOW = 32 << 10  # other threads get the processor between windows
_STRING_OR_NAME = re.compile(rb"(" + STRING + rb")(?!\s*:)|" + STRING)
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"  # Thai, Japanese, Chinese and Korean
_WORD = re.compile(rf"([{_UNSPACED}]+)|([^\W_{_UNSPACED}]+)")
_SHORTEST_FILE = 200
_BASE64 = re.compile(rf"[A-Za-z0-9+/=_-]{{{_SHORTEST_FILE},}}")
_ASCII_WORDS = bytes(ord(chr(code).lower()) if code < 128 and chr(code).isalnum() else 32 for code in range(256))

COMMON_BLOBS = 1000

_INDEX = table("blob_words", column("rowid"), column("words"))
_COMMANDS = table("blob_words", column("blob_words"), column("rowid"), column("words"))
_MERGED_PAGES = 200


def blob_words(text: bytes) -> str:
    """Return the distinct words in a blob's strings, joined by spaces. Field names and inline files are skipped."""
    words: dict[str, None] = {}
    for string in _strings(text):
        start = 0
        while start < len(string) and len(words) < MAX_WORDS:
            end = max(string.find(" ", start + _WINDOW, start + 2 * _WINDOW), start + _WINDOW)
            words |= dict.fromkeys(tokenize(_without_repeats_and_files(string[start:end])))
            start = end
    return " ".join(words).encode()[:_MAX_BYTES].decode(errors="ignore")


def tokenize(text: str) -> list[str]:
    """Split text into words. A script that has no spaces gives overlapping pairs of characters."""
    if text.isascii():
        words = text.encode().translate(_ASCII_WORDS).decode().split()
    else:
        words = []
        for unspaced, word in _WORD.findall(unicodedata.normalize("NFKC", text).casefold()):
            words += [word] if word else [unspaced[offset : offset + 2] for offset in range(len(unspaced))]
    return [word[:MAX_WORD] for word in words] if max(map(len, words), default=0) > MAX_WORD else words


def search_terms(text: str) -> list[tuple[str, bool]]:
    """Return the words of a search, each with whether it may match as a prefix."""
    # The lone last character of a run is indexed only where a run ends, and the pair before it has it already.
    words = tokenize(text)
    terms = [word for before, word in pairwise(["", *words]) if not (_is_unspaced(word) and before[1:] == word)]
    return [(term, offset == len(terms) or _is_unspaced(term)) for offset, term in enumerate(terms, 1)]


def _without_repeats_and_files(text: str) -> str:
    words = dict.fromkeys(text.split())
    return " ".join([each if len(each) < _SHORTEST_FILE else _BASE64.sub(" ", each) for each in words])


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


def index(connection: Connection, texts: Mapping[int, bytes]) -> None:
    """Index blobs, given their texts by id. Words hold only letters and digits, so neither database sees syntax."""
    insert_rows(connection, _INDEX, _words(texts))


def unindex(connection: Connection, texts: Mapping[int, bytes]) -> None:
    if is_sqlite(connection):
        insert_rows(connection, _COMMANDS, [("delete", *entry) for entry in _words(texts)])
        advance(connection, "dead_words")
    else:
        connection.execute(delete(_INDEX).where(_INDEX.c.rowid.in_(texts)))


def purge_step(connection: Connection, since: int | None) -> int | None:
    """Merge part of SQLite's index, which keeps deleted words until then. Pass each result back in until it is None."""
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


def calls_containing(connection: Connection, phrase: str, among_ids: tuple[int, int] | None = None) -> Select[int]:
    """Select the ids of calls with a blob that has all these words. The last word may be a prefix."""
    matching = select(_matching_blobs(connection, phrase).c.id)
    sides = (bodies.c.request_blob, bodies.c.response_blob)
    if among_ids:
        # The `+ 0` makes the database go through these few calls, and not through every matching blob.
        has_match = or_(*((side + 0).in_(matching) for side in sides))
        return select(bodies.c.id).where(bodies.c.id.between(*among_ids), has_match)
    return select(union(*(select(bodies.c.id).where(side.in_(matching)) for side in sides)).subquery())


def is_common(connection: Connection, phrase: str) -> bool:
    return connection.scalar(select(_matching_blobs(connection, phrase)).offset(COMMON_BLOBS).limit(1)) is not None


def _matching_blobs(connection: Connection, phrase: str) -> CTE:
    """Select the blobs that have the words, and all their ancestors."""
    matches: ColumnElement[bool]
    if not (terms := search_terms(phrase)):
        matches = false()
    elif is_sqlite(connection):
        matches = column("blob_words").op("MATCH")(" ".join(f'"{word}"{"*" * is_start}' for word, is_start in terms))
    else:
        from sqlalchemy.dialects.postgresql import TSQUERY  # a server on SQLite starts sooner without this dialect

        query = " & ".join(f"'{word}'{':*' * is_start}" for word, is_start in terms)
        matches = _INDEX.c.words.op("@@")(cast(literal(query), TSQUERY))
    matching = select(_INDEX.c.rowid.label("id")).where(matches).cte(recursive=True)
    return matching.union(select(blob_links.c.parent_id).join(matching, blob_links.c.child_id == matching.c.id))


def _words(texts: Mapping[int, bytes]) -> list[tuple[int, str]]:
    return [(blob_id, words) for blob_id in sorted(texts) if (words := blob_words(texts[blob_id]))]
