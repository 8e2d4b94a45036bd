"""The words of a piece of content, and of a search. Both databases index the same ones.

SQLite's index forgets a piece only when given its words again, so a change here needs a migration that rebuilds it.
"""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise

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


def words_of_piece(text: bytes) -> str:
    """The different words in its strings, with spaces between. Names of fields and inline files have none."""
    words: dict[str, None] = {}
    for string in _strings(text):
        start = 0
        while start < len(string) and len(words) < MAX_WORDS:
            end = max(string.find(" ", start + _WINDOW, start + 2 * _WINDOW), start + _WINDOW)
            words |= dict.fromkeys(words_of(_worth_reading(string[start:end])))
            start = end
    return " ".join(words).encode()[:_MAX_BYTES].decode(errors="ignore")


def words_of(text: str) -> list[str]:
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
    words = words_of(text)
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
