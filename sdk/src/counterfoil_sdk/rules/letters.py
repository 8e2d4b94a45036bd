"""Reduces text to its bare letters, so that spacing, case, accents and look-alikes cannot hide a phrase."""

import re
import unicodedata
from functools import lru_cache

# Each letter, and what can stand in for it: digits, signs, Cyrillic and Greek.
LOOK_ALIKES = {
    "a": "4@\u0430\u03b1",
    "c": "\u0441",
    "e": "3\u0435\u03b5",
    "i": "1l\u0131\u0456\u03b9",
    "o": "0\u043e\u03bf",
    "p": "\u0440\u03c1",
    "s": "5$\u0455",
    "t": "7\u0442\u03c4",
    "u": "\u03c5",
    "v": "\u03bd",
    "x": "\u0445",
    "y": "\u0443",
}
_STANDS_FOR = {other: letter for letter, others in LOOK_ALIKES.items() for other in others}
# Unicode has an invisible copy of ASCII here, which models can read.
_TAGS = range(0xE0000, 0xE0080)


@lru_cache(maxsize=8192)
def fold(character: str) -> str:
    """The letters that one character stands for: usually one or none."""
    if ord(character) in _TAGS:
        character = chr(ord(character) - _TAGS.start)
    parts = (_STANDS_FOR.get(part, part) for part in unicodedata.normalize("NFKD", character).casefold())
    return "".join(filter(str.isalpha, parts))


_ASCII_FOLDED = bytes(ord(fold(chr(code)) or " ") for code in range(128)) + bytes(range(128, 256))
_ASCII_DROPPED = bytes(code for code in range(128) if not fold(chr(code)))


def letters_of(text: str) -> str:
    """Folds every character. ASCII goes through one table, which is many times faster."""
    folded = text.encode(errors="ignore").translate(_ASCII_FOLDED, _ASCII_DROPPED).decode()
    if folded.isascii():
        return folded
    return re.sub(r"[^\0-\x7f][^\0-\x7f]*", lambda run: "".join(map(fold, run[0])), folded)


def origins(text: str) -> list[int]:
    """For each letter of `letters_of(text)`, where in the text it came from."""
    return [index for index, character in enumerate(text) for _ in fold(character)]


def phrase(regex: str) -> str:
    """Turns a regex written in ordinary words into one for bare letters."""
    return "".join(fold(each) if each.isalpha() or each in " '" else each for each in regex)
